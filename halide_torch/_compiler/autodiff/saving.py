"""What a forward pass keeps for its first gradient: reductions that are no larger than a tensor."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..._spec.operators import Argument, OperatorSpec, Saved, masked
from ..ir.costs import total_work
from ..ir.estimates import Estimates
from ..ir.expr import cast, is_float, load
from ..ir.intervals import Span
from ..ir.program import Program, Stage, sources_of
from ..ir.scans import scans_of, step_of
from ..ir.widths import Widths
from .gradients import gradients
from .searches import with_searches, worth_narrowing
from .shifts import with_shifts_detached
from .ties import is_extreme

_WORTH_KEEPING = 48  # Operations for each element.


def with_saved_outputs(program: Program, saved: Sequence[Saved]) -> Program:
    outputs = []
    for name, component, argument in saved:
        stage = program.stages[name]
        value = load(name, stage.axes, stage.values[component].type, component)
        label = f"{stage.label}, saved"
        outputs.append(Stage(stage.box, (cast(str(argument.dtype), value),), label=label))
    return replace(program, outputs=(*program.outputs, *outputs))


def worth_saving(
    program: Program, spec: OperatorSpec, mask: int, typical: Mapping[str, int]
) -> tuple[Saved, ...]:
    """Those that the gradients for `mask` would read."""
    estimates, candidates = Estimates.of_class(program, (), typical), list[Saved]()
    program = with_shifts_detached(program)
    program = with_searches(program, worth_narrowing(program, estimates, typical))
    boxes = [*(program.inputs[t.name].box for t in spec.tensors), *(o.box for o in program.outputs)]
    names: dict[Span, str] = {}
    for box, argument in zip(boxes, (*spec.tensors, *spec.outputs), strict=True):
        names |= dict(zip(box[::-1], argument.dims or (), strict=True))
    in_steps = {name for scan in scans_of(program) for name in step_of(program, scan)}
    for name, stage in program.stages.items():
        fits = any(collections.Counter(stage.box) <= collections.Counter(box) for box in boxes)
        if not (stage.update and stage.is_pointwise and fits) or name in in_steps:
            continue
        if _work(program, name, estimates) < _WORTH_KEEPING * estimates.points(stage.box):
            continue
        if is_extreme(stage) and not _is_repeatable(program, name):
            continue
        for component, value in enumerate(stage.values):
            dims = tuple(names[span] for span in stage.box[::-1])
            # It comes back as a gradient does, so it must be a float.
            dtype = value.type if is_float(value.type) else "float64"
            label = f"halide_torch_saved{len(candidates)}"
            argument = Argument(label, dims, dtype, bool(spec.own_batch), saved=True)
            candidates += [Saved(name, component, argument)] * (
                value.type not in ("int64", "uint64")
            )
    if not candidates:
        return ()
    further = spec.item.saving(candidates).derivative((mask,)).tensors[len(spec.tensors) :]
    wanted = [tensor.name for tensor in masked(spec.tensors, mask)]
    backward = gradients(
        with_saved_outputs(program, candidates), further, wanted, estimates, Widths()
    )
    read = set(sources_of(backward.every_stage()))
    pairs = zip(candidates, further[-len(candidates) :], strict=True)
    return tuple(saved for saved, argument in pairs if argument.name in read)


def _is_repeatable(program: Program, name: str) -> bool:
    """Whether another kernel would find the same terms. Scans and scatters may round otherwise."""
    sources = (each for each in program.upstream([name]) if each not in program.inputs)
    return all(each in program.stages and program.stages[each].is_pointwise for each in sources)


def _work(program: Program, name: str, estimates: Estimates) -> float:
    stages = (program.stages.get(each) for each in program.upstream([name]))
    return sum(total_work(stage, estimates) for stage in stages if stage)
