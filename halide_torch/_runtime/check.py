"""`ht.check`: tests an operator the ways that custom operators usually fail."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._spec.signature import evaluate
from .dispatch.operands import as_tensors
from .execute.validation import describe_results
from .operator import Operator

_ODD_SIZES = ((1,), (3, 7, 5, 2), (17, 1, 33, 3))
_GRADCHECK_SIZES = ((5, 6, 4, 7), (8,), (17,))
_MOST_ELEMENTS = 1 << 20


class _Skip(Exception):
    pass


def check(
    op: Operator, *args: Any, reference: Callable[..., Any] | None = None, **named: Any
) -> None:
    """Tests `op(*args)`, prints a table of the results, and raises AssertionError on a failure.

    It runs opcheck and gradcheck, and tries odd sizes and memory layouts. With a `reference`
    that takes the same arguments, it compares values and gradients with that too. For a function
    with no random numbers, `op.eager` is the default.
    """
    if not isinstance(op, Operator):
        raise TypeError(f"check: expected an operator from @ht.operator, got {op!r}")
    checker = _Checker(op, args, named, reference)
    rows = {
        "opcheck": checker.opcheck,
        "gradcheck": checker.gradcheck,
        "odd sizes": checker.odd_sizes,
        "layouts": checker.layouts,
        "reference": checker.reference,
    }
    failures = {}
    print(f"{op.__name__}:")
    for name, test in rows.items():
        try:
            verdict = f"ok{test() or ''}"
        except _Skip as reason:
            verdict = f"skipped: {reason}"
        except Exception as error:
            failures[name] = error
            verdict = f"FAILED: {str(error).strip().partition(chr(10))[0]}"
        print(f"  {name:<10} {verdict}")
    if failures:
        details = "\n".join(f"{name}: {error}" for name, error in failures.items())
        raise AssertionError(f"{op.__name__} failed {', '.join(failures)}\n{details}")


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _assert_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        if not ours.is_floating_point():
            torch.testing.assert_close(ours, theirs, check_dtype=False)
            continue
        # Sums differ by their order, in proportion to their largest terms. Python literals are
        # float32 in Halide, which bounds the precision of float64 too.
        tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-6 if ours.element_size() == 8 else 5e-5)
        finite = theirs.detach()[theirs.isfinite()].abs()
        scale = finite.max().item() if finite.numel() else 0.0
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance * max(scale, 0.1), equal_nan=True
        )


class _Checker:
    def __init__(
        self,
        op: Operator,
        args: Sequence[Any],
        named: Mapping[str, Any],
        expected: Callable[..., Any] | None,
    ) -> None:
        self.operator = op
        self.member, values = op._bind(args, named)
        self.spec, self.op = self.member.spec, self.member.call
        operands, self.scalars = self.member.split(values)
        self.tensors = [tensor.detach() for tensor in as_tensors(self.member, operands)[0]]
        self.sizes = describe_results(self.spec, self.tensors, self.scalars).sizes

        if expected is None and op._is_function and self.spec == self.spec.public:
            expected = op.eager

        def as_it_was_called(*arguments: Any) -> Any:
            assert expected
            now = dict(
                zip((argument.name for argument in self.spec.inputs), arguments, strict=True)
            )
            by_position = (now.get(name) for name in op._names[: len(args)])
            return expected(*by_position, **{key: now.get(key, v) for key, v in named.items()})

        self.expected = expected and as_it_was_called
        self.differentiable = self.spec.gradient != "none" and all(
            any(argument.floating for argument in side)
            for side in (self.spec.tensors, self.spec.outputs)
        )

    def opcheck(self) -> None:
        torch.library.opcheck(self.member.op, self._arguments(self._leaves(self.tensors)))

    def gradcheck(self) -> None:
        if reason := self._why_no_gradcheck():
            raise _Skip(reason)
        self._gradcheck(next(self._resized(_GRADCHECK_SIZES), self.tensors))

    def odd_sizes(self) -> str:
        """Against the reference; or else the unscheduled formula, and finite differences."""
        calls = list(self._resized(_ODD_SIZES))
        if not calls:
            raise _Skip("the operator takes none of them")
        checks = []
        if self.expected:
            for tensors in calls:
                _assert_close(
                    self._results(self.op, tensors), self._results(self.expected, tensors)
                )
            checks.append("the reference")
        if not self.expected and (
            plain := self.operator._plain_values(self.member, calls, self.scalars)
        ):
            for tensors, values in zip(calls, plain, strict=True):
                _assert_close(_as_tuple(self.op(*self._arguments(tensors))), values)
            checks.append("the unscheduled formula")
        if not (self.expected or self._why_no_gradcheck()):
            for tensors in calls:
                self._gradcheck(tensors, fast=True)
            checks.append("finite differences")
        if not checks:
            raise _Skip("nothing to compare with; give a reference")
        return f" ({len(calls)} of {len(_ODD_SIZES)} taken, against {' and '.join(checks)})"

    def layouts(self) -> None:
        def reversed_dims(tensor: Tensor) -> Tensor:
            order = list(reversed(range(tensor.dim())))
            return tensor.permute(order).contiguous().permute(order)

        def spaced(tensor: Tensor) -> Tensor:
            return torch.stack([tensor, tensor], dim=-1)[..., 1]

        def offset(tensor: Tensor) -> Tensor:
            return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

        expected = self._results(self.op, [tensor.contiguous() for tensor in self.tensors])
        for rearrange in (reversed_dims, spaced, offset):
            _assert_close(self._results(self.op, list(map(rearrange, self.tensors))), expected)

    def reference(self) -> None:
        if self.expected is None:
            raise _Skip("none given")
        _assert_close(
            self._results(self.op, self.tensors), self._results(self.expected, self.tensors)
        )

    def _why_no_gradcheck(self) -> str | None:
        if not self.differentiable:
            return "not differentiable"
        arguments = (*self.spec.tensors, *self.spec.outputs)
        fixed = any(a.floating and a.dtype not in (None, "float64") for a in arguments)
        return "it needs float64" if fixed or "float64" not in self.spec.dtypes else None

    def _gradcheck(self, tensors: Sequence[Tensor], fast: bool = False) -> None:
        """On small inputs gradcheck can afford the whole Jacobian."""
        random = torch.Generator().manual_seed(0)

        def apart(tensor: Tensor) -> Tensor:
            """Values that were drawn twice would tie, where finite differences mean nothing."""
            return tensor.double() * (1 - torch.rand(tensor.shape, generator=random) / 100).to(
                tensor.device
            )

        leaves = self._leaves([apart(t) if t.is_floating_point() else t for t in tensors])
        fast = fast or sum(tensor.numel() for tensor in leaves) > 2000
        torch.autograd.gradcheck(self.op, self._arguments(leaves), fast_mode=fast, nondet_tol=1e-9)

    def _arguments(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        return tuple(self.member.join(tensors, self.scalars))

    def _leaves(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            t.detach().requires_grad_(self.differentiable and t.is_floating_point())
            for t in tensors
        ]

    def _results(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then the gradients."""
        leaves = self._leaves(tensors)
        with torch.enable_grad():
            outputs = _as_tuple(function(*self._arguments(leaves)))
        tracked = [output for output in outputs if output.requires_grad]
        if not (self.differentiable and tracked):
            return list(outputs)
        random = torch.Generator().manual_seed(0)
        upstream = [torch.randn(o.shape, generator=random).to(o) for o in tracked]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return [*outputs, *torch.autograd.grad(tracked, wanted, upstream, materialize_grads=True)]

    def _resized(self, choices: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
        """Inputs of other sizes that the operator takes, drawn from the given values."""
        random = torch.Generator().manual_seed(0)
        for choice in choices:
            sizes = {symbol: choice[i % len(choice)] for i, symbol in enumerate(self.sizes)}
            tensors = []
            for argument, given in zip(self.spec.tensors, self.tensors, strict=True):
                shape = (
                    choice[:2]
                    if self.spec.pointwise
                    else [evaluate(d, sizes) for d in argument.dims or ()]
                )
                shape = [*choice[: 2 * argument.batched], *shape]
                if not given.numel() or torch.Size(shape).numel() > _MOST_ELEMENTS:
                    break
                picks = torch.randint(given.numel(), shape, generator=random).to(given.device)
                drawn = given.flatten()[picks]
                if argument.dtype not in (None, "bool") and not argument.floating:
                    drawn = drawn.clamp(
                        max=min(sizes.values(), default=1) - 1
                    )  # It may be an index.
                tensors.append(drawn)
            else:
                # A clear refusal of a size is no fault, unless the reference takes that size.
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    (self.expected or self.op)(*self._arguments(tensors))
                    describe_results(self.spec, tensors, self.scalars)
                    yield tensors
