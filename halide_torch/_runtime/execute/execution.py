"""Computes one pass of an operator, below autograd and every transform.

Python validates a call once for each geometry, and leaves the launcher a plan. Where tensors need
converting, or a batch is a loop, the plan is a function around further plans.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..._spec.operators import DerivativePath, OperatorSpec, batch_symbol
from .. import torch_internals as internals
from .batches import flattened, item_by_item, unflattened
from .call import Call, Function, Planned, as_final
from .kernels import KernelSource
from .launch import RejectedSizes, Step
from .layout import span
from .validation import describe_results, empty_outputs

_MOST_PLANS = 4096  # For each pass.

_C.bind_to_torch(internals, RejectedSizes)


class Executor:
    def __init__(self, spec: OperatorSpec, source: KernelSource) -> None:
        self.spec, self.source = spec, source
        self.derivative = functools.cache(spec.derivative)
        self._plans: dict[DerivativePath, _C.Plans] = {}
        self._savers: dict[object, Executor | None] = {}  # By geometry, and by source.
        self.plans_with_out = _no_plans(spec, with_out=True)  # `out` is their last tensor.

    def plans(self, path: DerivativePath) -> _C.Plans:
        if (plans := self._plans.get(path)) is None:
            plans = self._plans.setdefault(path, _no_plans(self.derivative(path)))
        return plans

    def forget_plans(self) -> None:
        for plans in (*self._plans.values(), self.plans_with_out):
            plans.clear()
        self._savers.clear()

    def saver(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], mask: int
    ) -> "Executor | None":
        """One whose last outputs are what backward should be given, for those gradients."""
        if self.spec.pointwise:
            return None
        ints = tuple(
            s
            for s, a in zip(scalars, self.spec.scalars, strict=True)
            if a.name in self.spec.shape_ints
        )
        key = mask, ints, *((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
        if key not in self._savers:
            if len(self._savers) > _MOST_PLANS:
                self._savers.clear()
            call = Call(self, tensors, scalars, ())
            source = self.source.saving(call.wanted(call.path), call.measures, mask)
            if source and source not in self._savers:
                self._savers[source] = Executor(self.spec.saving(source.saved), source)
            self._savers[key] = self._savers.get(source)
        return self._savers[key]

    def fake(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], path: DerivativePath = ()
    ) -> list[Tensor]:
        spec = self.derivative(path)
        results = describe_results(spec, tensors, scalars)
        return empty_outputs(spec, tensors, results, results.dtype, results.device)

    def run(
        self, tensors: Sequence[Tensor], scalars: Sequence[float], path: DerivativePath = ()
    ) -> list[Tensor]:
        plans = self.plans(path)
        if (outputs := plans.run(tensors, scalars, False)) is not None:
            return outputs
        call = Call(self, tensors, scalars, path)
        plan, outputs = self._planned(call)
        self._remember(plans, tensors, call, plan)
        return outputs

    def run_into(self, out: Tensor, tensors: Sequence[Tensor], scalars: Sequence[float]) -> bool:
        """For a pointwise operator. False, with nothing done, if its kernel cannot write there."""
        call = Call(self, tensors, scalars, ())
        if not (self.spec.strided and out.numel()) or (kernel := call.kernel((), ())).is_flat:
            return False
        launch = call.launch([Step(kernel, [0])], [out])
        try:
            launch.native.launch(launch.prepared, scalars, [out])
        except RejectedSizes:
            return False
        if launch.takes_them_as_they_are:
            launch.prepared = []
            self._remember(self.plans_with_out, [*tensors, out], call, launch.native)
        return True

    def _remember(
        self, plans: _C.Plans, tensors: Sequence[Tensor], call: Call, plan: _C.Plan | Function
    ) -> None:
        # An efficient zero tensor has no address, and must go through the dispatcher.
        if all(tensor.data_ptr() or not tensor.numel() for tensor in tensors):
            sizes = [(tensor.element_size(), span(tensor)) for tensor in tensors]
            fixed = [i for i, scalar in enumerate(self.spec.scalars) if scalar.name in call.fixed]
            plans.remember(tensors, call.scalars, plan, sizes, fixed)

    def _planned(self, call: Call) -> Planned:
        finals, results = call.finals(), call.results
        function: Function
        if not any(output.numel() for output in finals) or call.nothing_flows_back():
            function = functools.partial(_zeros, finals, results.device)
        elif any(step < 0 for step in call.path) and not self.source.batches(
            call.wanted(call.path)
        ):
            function = functools.partial(self._loop, call.path, call.batch, finals)
        else:
            return call.planned(finals)
        return function, function(call.tensors, call.scalars)

    def _loop(
        self,
        path: DerivativePath,
        batch: Sequence[int] | None,
        finals: Sequence[Tensor],
        tensors: Sequence[Tensor],
        scalars: Sequence[float],
    ) -> list[Tensor]:
        """Over the batch that came last."""
        end = max(position for position, step in enumerate(path) if step < 0)
        rest, symbol = path[:end] + path[end + 1 :], batch_symbol(path[: end + 1])
        if batch is not None:
            tensors = [
                flattened(t, a, batch) for t, a in zip(tensors, self.spec.tensors, strict=True)
            ]
        item = self.for_one_item if self.spec.own_batch and not end else self
        outputs = item_by_item(
            self.derivative(path), symbol, lambda each: item.run(each, scalars, rest), tensors
        )
        if batch is not None:
            outputs = [
                unflattened(t, a, batch) for t, a in zip(outputs, self.spec.outputs, strict=True)
            ]
        return list(map(as_final, outputs, finals))

    @functools.cached_property
    def for_one_item(self) -> "Executor":
        return Executor(self.spec.item, self.source)


def _no_plans(spec: OperatorSpec, with_out: bool = False) -> _C.Plans:
    kinds = "".join(argument.python_type[0].lower() for argument in spec.inputs)
    ints = (
        torch.iinfo(getattr(torch, str(a.dtype))) for a in spec.scalars if a.python_type == "int"
    )
    limits = [(each.min, min(each.max, 2**63 - 1)) for each in ints]
    modes = (*internals.MODE_CHECKS, *[internals.autocast_enabled] * bool(spec.autocast))
    typed = all(argument.dtype for argument in spec.tensors)
    context = (torch.get_default_dtype if spec.tensors else _defaults) if typed else None
    return _C.Plans(kinds + "t" * with_out, limits, modes, context, _MOST_PLANS, with_out)


def _defaults() -> object:
    return torch.get_default_dtype(), torch.get_default_device()


def _zeros(finals: Sequence[Tensor], device: torch.device, *_: object) -> list[Tensor]:
    return [torch.zeros_like(final, device=device) for final in finals]
