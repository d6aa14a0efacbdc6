"""Functions that torch has no kernel for, or that could take square memory: time, and peak memory.

`python -m benchmarks.recurrences [NAME ...]` runs those whose names start so. The delta rule's
rival needs the `originals` extra.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

from . import formula_rivals
from .formula_cases import normal, uniform
from .imaging_measure import EAGER_FREE, in_fresh_process, peak_bytes
from .race import print_table, race
from .scheduler import check_agreement


@ht.operator(
    "q[..., T, K], k[..., T, K], v[..., T, V], gate[..., T], rate[..., T]"
    " -> out[..., T, V], memory[..., K, V]"
)
def delta_rule(q: Array, k: Array, v: Array, gate: Array, rate: Array) -> Any:
    (T, K), V = k.shape, v.shape[1]

    def recalled(memory: Array, key: Array) -> Any:
        return lang.array(V, lambda j: lang.sum(key[i] * memory[i, j] for i in lang.range(K)))

    def step(memory: Array, t: Value) -> Any:
        kept, old = gate[t].exp(), recalled(memory, k[t])
        change = lang.array(V, lambda j: rate[t] * (v[t, j] - kept * old[j]))
        memory = lang.array((K, V), lambda i, j: kept * memory[i, j] + k[t, i] * change[j])
        return memory, recalled(memory, q[t])

    return lang.scan(step, lang.array((K, V), lambda i, j: 0.0), T)[::-1]


@ht.operator("cloud[..., N, 3] -> picks[..., count]:int64")
def farthest_points(cloud: Array, count: int) -> Any:
    def step(gaps: Array, _: Value) -> Any:
        pick = lang.argmax(gaps)

        def gap(n: Value) -> Value:
            square: Value = sum((cloud[n, c] - cloud[pick, c]) ** 2 for c in range(3))
            return torch.minimum(gaps[n], square)

        return lang.array(gaps.shape, gap), pick

    return lang.scan(step, lang.array(cloud.shape[0], lambda n: torch.inf), count)[1]


@ht.operator("q[..., N, D], k[..., M, D], v[..., M, D] -> out[..., N, D]")
def attention(q: Array, k: Array, v: Array) -> Any:
    (N, D), M = q.shape, k.shape[0]
    scores = lang.array((N, M), lambda n, m: lang.sum(q[n, d] * k[m, d] for d in lang.range(D)))
    weights = lang.array((N, M), lambda n, m: (scores[n, m] - lang.logsumexp(scores[n])).exp())
    return lambda n, d: lang.sum(weights[n, m] * v[m, d] for m in lang.range(M))


@ht.operator("begin[R]:int64, end[R]:int64, column[Z]:int64, entry[Z], dense[C, D] -> out[R, D]")
def sparse_product(begin: Array, end: Array, column: Array, entry: Array, dense: Array) -> Any:
    (Z,), C = entry.shape, dense.shape[0]
    return lambda r, d: lang.sum(
        entry[z] * dense[column[z].clamp(0, C - 1), d]
        for z in lang.range(begin[r].clamp(0, Z), end[r].clamp(0, Z))
    )


def chunked_delta_rule(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    from transformers.models.qwen3_next import modeling_qwen3_next

    q, *others = (tensor.transpose(0, 1)[None] for tensor in tensors)
    chunked = inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)
    out, memory = chunked(q * q.shape[-1] ** 0.5, *others, output_final_state=True)
    return out[0].transpose(0, 1), memory[0]


class TorchSparse(torch.autograd.Function):
    """Its kernels, without the dense gradient that making a sparse tensor has."""

    @staticmethod
    def forward(ctx: Any, begin: Tensor, end: Tensor, column: Tensor, *floats: Tensor) -> Tensor:
        rows, (entry, ctx.dense) = torch.cat([begin, end[-1:]]), floats
        shape = len(begin), len(ctx.dense)
        ctx.matrix = torch.sparse_csr_tensor(rows, column, entry, shape, check_invariants=False)
        return torch.mm(ctx.matrix, ctx.dense)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        entries = torch.sparse.sampled_addmm(ctx.matrix, upstream, ctx.dense.T, beta=0).values()
        return None, None, None, entries, ctx.matrix.t() @ upstream


class Case(NamedTuple):
    op: Callable[..., Any]
    arguments: Callable[[], list[Any]]
    rival: Callable[..., Any] | None = None


def _delta_arguments() -> list[Any]:
    q, k = (F.normalize(torch.randn(4, 2048, 128), dim=-1).requires_grad_() for _ in "qk")
    return [q, k, normal(4, 2048, 128), uniform(4, 2048, scale=-0.1), uniform(4, 2048)]


def _sparse_arguments(rows: int = 100_000) -> list[Any]:
    begin, apart = torch.arange(rows) * 20, rows // 20
    column = (torch.randint(apart, (rows, 20)) + torch.arange(20) * apart).flatten()
    return [begin, begin + 20, column, normal(rows * 20), normal(rows, 64)]


def _scan_arguments(length: int = 200_000) -> list[Any]:
    u, delta = normal(1, 64, length), uniform(1, 64, length, scale=0.1)
    return [u, delta, uniform(64, 16, scale=-4), normal(1, 16, length), normal(1, 16, length)]


def _attention(length: int) -> Case:
    def rival(*tensors: Tensor) -> Tensor:
        q, k, v = (tensor[None] for tensor in tensors)
        return F.scaled_dot_product_attention(q, k, v, scale=1)[0]

    return Case(attention, lambda: [normal(4, length, 64, scale=0.3) for _ in "qkv"], rival)


CASES = {
    "delta rule, 4x2048x128": Case(delta_rule, _delta_arguments, chunked_delta_rule),
    "farthest points, 4096 of 4x131072": Case(
        farthest_points, lambda: [torch.rand(4, 131_072, 3), 4096], formula_rivals.farthest_points
    ),
    "attention, 4x4096x64": _attention(4096),
    "attention, 4x16384x64": _attention(16384),
    "sparse product, 100000 rows of 20, 64 wide": Case(
        sparse_product, _sparse_arguments, TorchSparse.apply
    ),
    "selective_scan, 64x200000, 16 states": Case(ht.ops.selective_scan, _scan_arguments),
}


def step(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Results, and gradients if there are any. The results serve as upstream gradients."""
    results = function(*arguments)
    results = [results] if torch.is_tensor(results) else list(results)
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    upstream = [result.detach() for result in results]
    return [*results, *(torch.autograd.grad(results, leaves, upstream) if leaves else ())]


def peaks(name: str) -> list[float]:
    """In MiB: its tensors, and then our peak and the rival's."""
    op, arguments, rival = CASES[name].op, CASES[name].arguments(), CASES[name].rival
    tensors = sum(
        each.nbytes for each in (*arguments, *step(op, arguments)) if torch.is_tensor(each)
    )
    found = (peak_bytes(partial(step, f, arguments)) for f in (op, rival) if f)
    return [amount / 2**20 for amount in (tensors, *found)]


def row(name: str) -> list[str]:
    op, arguments, rival = CASES[name].op, CASES[name].arguments(), CASES[name].rival
    if rival:
        ours, theirs = ([t.double() for t in step(f, arguments)] for f in (op, rival))
        check_agreement(ours, theirs)
    contenders = {str(f): partial(step, f, arguments) for f in (op, rival) if f}
    times = [f"{seconds * 1e3:.0f}" for seconds in race(contenders).values()]
    ratio = [f"{float(times[1]) / float(times[0]):.2f}"] if rival else ["", ""]
    memory = [f"{amount:.0f}" for amount in in_fresh_process(EAGER_FREE, peaks, name)]
    return [name, *times, *ratio, *memory, *[""] * (not rival)]


def main(*names: str) -> None:
    header = ["Work", "ours (ms)", "rival (ms)", "times faster"]
    header += ["tensors (MiB)", "our peak", "rival's peak"]
    rows = (row(name) for name in CASES if name.startswith(names or ""))
    print_table("Forward and backward", header, rows)


if __name__ == "__main__":
    torch.set_num_threads(2)
    main(*sys.argv[1:])
