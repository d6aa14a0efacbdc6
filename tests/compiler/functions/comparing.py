"""Holds an operator's results and gradients against those of its eager form."""

import torch
from torch.testing import assert_close


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def passes(function, arguments, device, trained=None):
    """The results and then the gradients, on the CPU. Each upstream gradient is a fixed pattern."""
    moved = [a.detach().to(device) if torch.is_tensor(a) else a for a in arguments]
    floating = [i for i, a in enumerate(moved) if torch.is_tensor(a) and a.is_floating_point()]
    leaves = [moved[i].requires_grad_() for i in trained or floating]
    results = function(*moved)
    results = [results] if torch.is_tensor(results) else list(results)
    varied = [result for result in results if result.is_floating_point()]
    upstream = [torch.arange(r.numel()).sin().view(r.shape).to(device, r.dtype) for r in varied]
    return [t.detach().cpu() for t in (*results, *torch.autograd.grad(varied, leaves, upstream))]


def agrees_with_eager(op, arguments, device, **tolerances):
    assert_close(passes(op, arguments, device), passes(op.eager, arguments, "cpu"), **tolerances)
