"""What each of two gloo ranks checks. test_distributed.py starts it under torchrun."""

import copy
import importlib.util

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

from examples.train import network

from .operations import EVERY_ROUTE


def check_data_parallel(mesh):
    single, points = network(), torch.randn(8, 2)
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    sharded = copy.deepcopy(single)
    for module in (sharded[1], sharded[2], sharded):
        fully_shard(module, mesh=mesh)

    single(points).square().mean().backward()
    for model in (replicated, sharded):
        model(points.chunk(2)[mesh.get_rank()]).square().mean().backward()
    expected = [parameter.grad for parameter in single.parameters()]
    assert_close([parameter.grad for parameter in replicated.parameters()], expected)
    assert_close([parameter.grad.full_tensor() for parameter in sharded.parameters()], expected)


def check_dtensor(mesh, operation):
    for placement in (Shard(0), Shard(1), Replicate()):
        whole = operation.operands(4, 6)  # Torch 2.10 gathers any gradient with uneven shards.
        parts = [distribute_tensor(x, mesh, [placement]).requires_grad_() for x in whole]
        with CommDebugMode() as communication:
            result = operation.ours(*parts)
            result.backward(torch.ones_like(result))
        part_gradients = [part.grad for part in parts]
        assert communication.get_total_counts() == 0
        assert all(x.placements == (placement,) for x in (result, *part_gradients))
        leaves = [x.requires_grad_() for x in whole]
        expected = operation.eager(*leaves)
        assert_close(result.full_tensor(), expected)
        assert_close(
            [g.full_tensor() for g in part_gradients], torch.autograd.grad(expected.sum(), leaves)
        )

    first, rest = torch.randn(5, 6), list(torch.randn(operation.arity - 1, 6))
    replicas = [distribute_tensor(x, mesh, [Replicate()]) for x in rest]
    with CommDebugMode() as communication, torch.inference_mode():
        result = operation.ours(
            distribute_tensor(first, mesh, [Shard(0)], src_data_rank=None), *replicas
        )
    assert (result.placements, communication.get_total_counts()) == ((Shard(0),), 0)
    assert_close(result.full_tensor(), operation.eager(first, *rest))
    result = operation.ours(DTensor.from_local(first, mesh, [Partial()]), *replicas)
    assert_close(result.full_tensor(), operation.eager(2 * first, *rest))


def check_batch_dimensions(mesh):
    """The gain is shared by the batch, so each rank holds a part of its gradient."""
    from .calls.operators import rms_norm, rms_norm_reference

    whole = [torch.randn(shape, requires_grad=True) for shape in ((3, 4, 5), (5,))]
    expected = rms_norm_reference(*whole)
    placements = zip(whole, (Shard(1), Replicate()), strict=True)
    parts = [distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in placements]
    with CommDebugMode() as communication:
        results = [rms_norm(*parts), rms_norm(*(part.detach() for part in parts))]
    assert communication.get_total_counts() == 0
    for result in results:
        assert result.placements == (Shard(1),)
        assert_close(result.full_tensor(), expected)
    gradients = torch.autograd.grad(results[0], parts, torch.ones_like(results[0]))
    assert_close([g.full_tensor() for g in gradients], torch.autograd.grad(expected.sum(), whole))


if __name__ == "__main__":
    torch.manual_seed(0)
    cpu_mesh = init_device_mesh("cpu", (2,))
    check_data_parallel(cpu_mesh)
    for route in EVERY_ROUTE.values():
        check_dtensor(cpu_mesh, route)
    if importlib.util.find_spec("halide"):
        check_batch_dimensions(cpu_mesh)
    torch.distributed.barrier()
    print("rank checked")
    torch.distributed.destroy_process_group()
