"""`op.eager`: runs an operator's function with torch's kernels, on whole tensors of indices.

Each open loop has a dimension, counted from the last. So values broadcast, and one that a loop
cannot change has size 1 there. The outermost loop is over the items of the batch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._spec.operators import Argument, OperatorSpec
from ..lang._arrays import Array, Index, Reader, Value
from ..lang._calls import named_dims, results_of
from ..lang._evaluator import Loop, Reduction, Step, evaluating
from ..lang._loops import opened
from .execute.validation import check_scalars, describe_results, dtype_of

# What `+=` and its kin call. A value never changes, and may have to grow by a dimension.
_NOT_IN_PLACE = {
    **{f"{name}_": getattr(Tensor, name) for name in ("add", "sub", "mul", "div", "pow")},
    **{f"{name}_": getattr(Tensor, name) for name in ("floor_divide", "remainder")},
    **{f"__i{n}__": getattr(Tensor, f"__{n}__") for n in ("and", "or", "xor", "lshift", "rshift")},
}


def run_eagerly(
    function: Callable[..., Any],
    spec: OperatorSpec,
    tensors: Sequence[Tensor],
    scalars: Sequence[Any],
) -> list[Tensor]:
    check_scalars(spec, scalars)
    results = describe_results(spec, tensors, scalars)
    batch = results.shapes[0] if spec.pointwise else results.batch
    evaluator = _Eager(torch.promote_types(results.dtype, torch.float32), results.device)

    def items_of(argument: Argument, tensor: Tensor) -> Tensor:
        own = tensor.shape[tensor.dim() - len(named_dims(spec, argument)) :]
        dtype = dtype_of(argument, evaluator.dtype)
        tensor = tensor.to(results.device, torch.float32 if dtype == torch.float16 else dtype)
        if not (spec.pointwise or argument.batched):
            return tensor[None]
        return tensor.expand((*batch, *own)).reshape(math.prod(batch), *own)

    items = {a: items_of(a, tensor) for a, tensor in zip(spec.tensors, tensors, strict=True)}

    def read(argument: Argument, index: Index) -> Tensor:
        return evaluator.gathered(
            items[argument], (_along(0, len(items[argument]), results.device), *index)
        )

    def finish(output: Argument, loops: Sequence[Loop], value: Tensor) -> Tensor:
        whole = value.expand(evaluator.shape())
        whole = whole.permute(*reversed(range(whole.dim()))).to(dtype_of(output, results.dtype))
        return whole.reshape((*batch, *whole.shape[1:])).contiguous()

    numbers = [float(v) if a.floating else v for a, v in zip(spec.scalars, scalars, strict=True)]
    with evaluating(evaluator), _Precision(evaluator.dtype), opened([(0, math.prod(batch))]):
        return results_of(function, spec, results.sizes, numbers, read, finish)


class _Precision(TorchFunctionMode):
    """Where torch would choose its default dtype, as for `i * 0.1`, it takes the operator's."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = _NOT_IN_PLACE.get(function.__name__, function)
        result = function(*args, **(kwargs or {}))
        tensors = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Tensor)]
        if not isinstance(result, Tensor) or function.__name__ in ("float", "double", "to", "type"):
            return result
        from_integers = bool(tensors) and not any(t.is_floating_point() for t in tensors)
        if not (from_integers and result.is_floating_point()) or result.dtype == self._dtype:
            return result

        def precise(arg: Any) -> Any:
            return tensors[0].new_tensor(arg, dtype=self._dtype) if isinstance(arg, float) else arg

        if function.__name__ == "where":
            return function(*map(precise, args), **(kwargs or {}))
        args = [arg.to(self._dtype) if isinstance(arg, Tensor) else arg for arg in args]
        return function(*args, **(kwargs or {}))


def _along(depth: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device).view(count, *[1] * depth)


class _Eager:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device
        self.loops: list[Loop] = []
        self._runs: dict[Loop, Tensor] = {}  # Where each has a step, if its length varies.

    def shape(self) -> list[int]:
        return [len(loop.index) for loop in reversed(self.loops)]

    def _running(self) -> Tensor:
        """Where every open loop has a step."""
        masks = (self._runs[loop] for loop in self.loops if loop in self._runs)
        everywhere = self.value(True).expand([min(count, 1) for count in self.shape()] or [1])
        return functools.reduce(torch.logical_and, masks, everywhere)

    def loop(self, start: Value, stop: Value) -> Loop:
        count = self.index("lang.range", stop, None) - self.index("lang.range", start, None)
        counts = count.where(self._running(), 0)
        steps = _along(
            len(self.loops), max(int(counts.max()), 0) if counts.numel() else 0, self._device
        )
        if isinstance(start, int) and isinstance(stop, int):
            return Loop(start + _along(len(self.loops), max(stop - start, 0), self._device))
        # A step that is not taken repeats the last one, which is a valid index.
        loop = Loop(start + steps.minimum(count - 1))
        self._runs[loop] = steps < count
        return loop

    def value(self, given: Any) -> Tensor:
        if isinstance(given, Array):
            given._not_a_value()
        if isinstance(given, Tensor):
            return given.to(self._device) if given.dim() else given.to(self._device)[None]
        dtype = self.dtype if isinstance(given, float) else None
        return torch.tensor([given], dtype=dtype, device=self._device)

    def like(self, given: Any, other: Tensor) -> Tensor:
        return self.value(given).to(other.dtype)

    def size(self, caller: str, given: Any) -> int:
        if not isinstance(given, int):
            raise TypeError(f"{caller}: a size must be an int, made of sizes and int arguments")
        return max(given, 0)

    def check_shape(self, what: str, found: Sequence[int], wanted: Sequence[int]) -> None:
        if tuple(found) != tuple(wanted):
            raise RuntimeError(f"{what} must have the shape {list(wanted)}, got {list(found)}")

    def index(self, axis: str, given: Any, size: int | None) -> Tensor:
        index = self.value(given)
        if index.is_floating_point() or index.dtype == torch.bool:
            raise TypeError(f"{axis} needs an integer, got {index.dtype}. Use // or .long().")
        index = index.long()
        if size is None:
            return index
        outside = ((index < 0) | (index >= size)) & self._running()
        if outside.any():
            found = int(index.expand_as(outside)[outside][0])
            raise IndexError(f"{axis} has {size} elements, and is read at {found}")
        return index.clamp(0, size - 1)

    def gathered(self, data: Tensor, index: Index) -> Tensor:
        if data.numel() and any(loop in self._runs for loop in self.loops):
            return data[index].where(self._running(), data[index].detach())  # It shuts out NaN.
        if data.numel():
            return data[index]
        return data.sum().to(data.dtype).expand(torch.broadcast_shapes(*(i.shape for i in index)))

    def folded(self, index: Tensor, size: int, mode: str) -> Tensor:
        if mode == "reflect":
            turn = index % max(2 * size - 2, 1)
            return turn.minimum(2 * size - 2 - turn)
        return index % max(size, 1) if mode == "circular" else index.clamp(0, size - 1)

    def chosen(self, position: Tensor, values: Sequence[Tensor]) -> Tensor:
        numbered = reversed(list(enumerate(values[:-1])))
        return functools.reduce(
            lambda rest, n: n[1].where(position == n[0], rest), numbered, values[-1]
        )

    def stored(self, loops: Sequence[Loop], value: Tensor) -> Reader:
        return self._reader(self._spread(value, loops), len(loops))

    def _spread(self, value: Tensor, loops: Sequence[Loop]) -> Tensor:
        """With a dimension for each open loop, and with these loops' in full."""
        value = value[(None,) * (len(self.loops) - value.dim())]
        return value.expand(*self.shape()[: len(loops)], *value.shape[len(loops) :])

    def _reader(self, data: Tensor, rank: int) -> Reader:
        """The first dimensions of `data` are an array's own, reversed. The rest are open loops'."""
        around = [_along(d, count, self._device) for d, count in enumerate(data.shape[rank:][::-1])]
        return lambda index: self.gathered(data, (*index[::-1], *around[::-1]))

    def _steps(self, loops: Sequence[Loop], term: Tensor, idle: Any) -> Tensor:
        """The terms in order along the first dimension, and `idle` for a step that is not taken."""
        for loop in (loop for loop in loops if loop in self._runs):
            term = term.where(self._runs[loop], self.like(idle, term))
        whole = self._spread(term, loops)
        if not loops:
            return whole[None]
        outermost_first = (*reversed(range(len(loops))), *range(len(loops), whole.dim()))
        return whole.permute(outermost_first).flatten(0, len(loops) - 1)

    def reduced(self, kind: Reduction, loops: Sequence[Loop], term: Tensor) -> Tensor:
        if kind == "logsumexp" and not term.is_floating_point():
            term = term.to(self.dtype)
        idle = {"sum": 0, "prod": 1}.get(kind, _worst(term, largest=kind != "amin"))
        steps = self._steps(loops, term, idle)
        if not len(steps) and any(loop in self._runs for loop in loops):
            steps = torch.cat([steps, self.like(idle, term).expand(1, *steps.shape[1:])])
        result: Tensor = getattr(steps, kind)(0)
        return result

    def best(
        self, caller: str, loops: Sequence[Loop], term: Tensor, count: int, largest: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        steps = self._steps(loops, term, _worst(term, largest))
        if len(steps) < count and any(loop in self._runs for loop in loops):
            missing = self.like(_worst(term, largest), term).expand(count, *steps.shape[1:])
            steps = torch.cat([steps, missing])
        if len(steps) < count:
            raise RuntimeError(f"{caller} needs at least {count} terms, got {len(steps)}")
        values, places = steps.sort(dim=0, descending=largest, stable=True)
        if caller == "lang.argmin":  # NaN is the smallest there, and the largest to sort.
            places = (steps.long() if steps.dtype == torch.bool else steps).argmin(0, keepdim=True)
        return list(values[:count]), list(places[:count])

    def scattered(
        self, shape: Sequence[int], loops: Sequence[Loop], index: Index, value: Tensor
    ) -> Reader:
        pairs = enumerate(zip(index, shape, strict=True))
        place = [self.index(f"axis {axis} of lang.scatter", i, size) for axis, (i, size) in pairs]
        outer = self.shape()[len(loops) :]
        around = [_along(d, count, self._device) for d, count in enumerate(outer[::-1])]
        value = value if value.is_floating_point() else value.long()
        value = value.where(self._running(), 0).expand(self.shape())
        total = value.new_zeros((*shape[::-1], *outer))
        if total.numel():
            places = tuple(i.expand_as(value) for i in (*place[::-1], *around[::-1]))
            total = total.index_put(places, value, accumulate=True)
        return self._reader(total, len(shape))

    def scan(
        self, step: Step, initial: list[Array], length: int, reverse: bool
    ) -> tuple[list[Array], list[Array]]:
        if not length:  # One step, taken nowhere, shows what the outputs are.
            with opened([(0, 0)]) as (loop,):
                shapes = [(0, *each.shape) for each in step(initial, loop.index)[1]]
            return initial, [Array("lang.scan", s, lambda _: self.value(0.0)) for s in shapes]
        state, rows = initial, []
        for t in range(length)[:: -1 if reverse else 1]:
            state, outputs = step(state, self.value(t))
            state = [
                Array("lang.scan", s.shape, self._reader(self._data(s), s.ndim)) for s in state
            ]
            rows.append(list(map(self._data, outputs)))
        stacked = []
        for output, column in zip(
            outputs, zip(*rows[:: -1 if reverse else 1], strict=True), strict=True
        ):
            data = torch.stack(torch.broadcast_tensors(*column), output.ndim)
            read = self._reader(data, output.ndim + 1)
            stacked.append(Array("lang.scan", (length, *output.shape), read))
        return state, stacked

    def _data(self, array: Array) -> Tensor:
        with opened((0, size) for size in array.shape) as loops:
            return self._spread(array[tuple(loop.index for loop in loops)], loops)

    def rand(self) -> Tensor:
        return torch.rand(self.shape(), dtype=self.dtype, device=self._device)


def _worst(like: Tensor, largest: bool) -> float:
    if like.is_floating_point():
        return -math.inf if largest else math.inf
    if like.dtype == torch.bool:
        return not largest
    return torch.iinfo(like.dtype).min if largest else torch.iinfo(like.dtype).max
