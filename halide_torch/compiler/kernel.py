"""Schedules one kernel and compiles it to a static library. Runs in a child process."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import halide as hl

from .._signature import evaluate
from .._spec import KernelId, KernelTraits, mask_of
from . import halide_internals, targets
from .algorithm import Algorithm, build_algorithm
from .atomics import refuse_cpu_loops
from .cache import Cache, Entry, digest
from .cpu_schedule import schedule_for_cpu
from .cuda_lowering import lower_for_cuda
from .declaration import Declaration
from .errors import ScheduleIgnored
from .gpu_schedule import schedule_for_gpu
from .placement import Placement
from .pointwise_schedule import CPU_RANK, GPU_RANK, schedule_pointwise

_HALIDE_VERSION = metadata.version("halide")
_ESTIMATED_EXTENT = 256
_READABLE_FILES = {
    "stmt": hl.OutputFileType.conceptual_stmt,
    "assembly": hl.OutputFileType.assembly,
    "ptx": hl.OutputFileType.device_code,
}


@dataclass(frozen=True)
class KernelRequest:
    declaration: Declaration
    kernel: KernelId
    emit: tuple[str, ...] = ()  # Keys of _READABLE_FILES.
    # Sizes for the operator's named autoscheduler. None asks for our own automatic schedule.
    estimates: Mapping[str, int] | None = None
    host: str = targets.HOST

    def describe(self) -> str:
        operator, path, dtype, target = self.kernel
        order = {0: "forward", 1: "backward"}.get(len(path), f"derivative of order {len(path)}")
        return f"{operator} ({order}, {dtype}, {target})"


def fingerprint(pipeline: Any) -> str:
    return digest(_HALIDE_VERSION, hl.serialize_pipeline(pipeline))


def build_runtime(cache: Cache, host: str = targets.HOST) -> Entry:
    """Halide's runtime, which serves all of a library's kernels."""
    name = f"runtime_{digest(_HALIDE_VERSION, host)}"

    def build(folder: Path) -> None:
        archive = {
            hl.OutputFileType.static_library: str(folder / (name + targets.archive_suffix(host)))
        }
        hl.compile_standalone_runtime(archive, hl.Target(host + targets.FEATURES["cuda"]))

    return cache.get(name, build)


def build_kernel(request: KernelRequest, cache: Cache) -> Entry:
    """The entry is named as its C function. Its facts are `traits` and `warnings`."""
    declaration, path = request.declaration, request.kernel.path
    try:
        return _build(request, cache, all_gradients=False)
    except hl.HalideError:
        everything = mask_of(tensor.floating for tensor in declaration.spec.tensors)
        if not declaration.backward or len(path) != 1 or path == (everything,):
            raise
    # Its schedule ties one gradient to another.
    whole = replace(request, kernel=request.kernel._replace(path=(everything,)))
    return _build(whole, cache, all_gradients=True)


def _build(request: KernelRequest, cache: Cache, all_gradients: bool) -> Entry:
    declaration, (_, path, dtype, variant) = request.declaration, request.kernel
    on_gpu, strided = variant == "cuda", declaration.spec.derivative(path).strided
    features = "-strict_float-no_runtime-no_bounds_query"  # The first keeps NaN and infinities.
    target = hl.Target(request.host + targets.FEATURES[variant] + features)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        algorithm = build_algorithm(
            declaration,
            path,
            dtype,
            target,
            strided_rank=(GPU_RANK if on_gpu else CPU_RANK) if strided else None,
            keep_schedule=not strided and declaration.schedules_itself(path),
        )
    autoscheduler = None if request.estimates is None else declaration.autoscheduler(variant)
    if strided:
        aligned = hl.Param(hl.Bool(), "all_aligned")
        outputs = schedule_pointwise(algorithm, aligned, target)
        triples = zip(algorithm.buffers, algorithm.numbers, strict=True)
        parameters = [*(p for buffer, number in triples for p in (buffer, *number)), aligned]
    else:
        outputs = algorithm.outputs if autoscheduler else _schedule(algorithm, declaration, target)
        parameters = algorithm.buffers
        for output, argument in zip(outputs, algorithm.spec.outputs, strict=True):
            algorithm.constrain(output.output_buffer(), argument)
    arguments = [halide_internals.as_argument(p) for p in (*parameters, *algorithm.scalars)]
    pipeline = hl.Pipeline(outputs)
    for condition, message in algorithm.requirements:
        pipeline.add_requirement(condition, *message)

    names = [argument.name for argument in algorithm.spec.inputs]
    key = digest(
        fingerprint(pipeline), names, str(target), autoscheduler, all_gradients, request.emit
    )
    # Named after the class that defines the algorithm, so that operators can share a kernel.
    author = declaration.author(path).generate.__qualname__.removesuffix(".generate")
    label = re.sub(r"\W", "", author.rpartition(".")[2], flags=re.ASCII).strip("_").lower()
    name = "_".join([label or "kernel", *(f"d{mask}" for mask in path), dtype, variant, key])

    def compile_into(folder: Path) -> dict[str, Any]:
        if autoscheduler:
            _autoschedule(pipeline, algorithm, autoscheduler, request.estimates or {}, target)
        traits = KernelTraits(not strided, False, False, all_gradients)
        if on_gpu:
            module, traits = lower_for_cuda(
                pipeline, algorithm, arguments, name, target, folder, traits
            )
        else:
            module = pipeline.compile_to_module(arguments, name, target)
            if autoscheduler or declaration.schedules_itself(path):
                refuse_cpu_loops(module, folder)
        files = {
            hl.OutputFileType.static_library: targets.archive_suffix(request.host),
            hl.OutputFileType.c_header: ".h",
            **{
                _READABLE_FILES[kind]: f".{kind}"
                for kind in request.emit
                if on_gpu or kind != "ptx"
            },
        }
        module.compile({kind: str(folder / (name + suffix)) for kind, suffix in files.items()})
        # Halide warns of literals rounded to float32, which matters in float64 alone.
        shown = [w for w in caught if dtype == "float64" or w.category is ScheduleIgnored]
        return {"traits": traits, "warnings": [str(warning.message) for warning in shown]}

    return cache.get(name, compile_into)


def _schedule(algorithm: Algorithm, declaration: Declaration, target: Any) -> list[Any]:
    """Returns the pipeline's outputs."""
    instance = algorithm.instance
    if instance is not None:
        if declaration.schedule == "manual":
            return algorithm.outputs
        has_method = declaration.schedule is None and hasattr(instance, "schedule")
        if has_method and instance.schedule() is not NotImplemented:
            return algorithm.outputs
    outputs = []
    for func in algorithm.outputs:
        point = tuple(hl.Var(f"x{index}") for index in range(func.dimensions()))
        outputs.append(hl.Func(f"{func.name()}_stored"))
        outputs[-1][point] = func[point]
    placement = Placement(outputs, algorithm.values)
    if target.has_gpu_feature():
        schedule_for_gpu(placement)
    else:
        schedule_for_cpu(placement, target)
    return outputs


def _autoschedule(
    pipeline: Any, algorithm: Algorithm, name: str, estimates: Mapping[str, int], target: Any
) -> None:
    sizes = {symbol: estimates.get(symbol, _ESTIMATED_EXTENT) for symbol in algorithm.extents}
    spec = algorithm.spec
    for item, argument in zip(
        (*algorithm.buffers, *algorithm.outputs), (*spec.tensors, *spec.outputs), strict=True
    ):
        extents = [max(evaluate(dim, sizes), 1) for dim in reversed(algorithm.dims(argument))]
        item.set_estimates([hl.Range(0, extent) for extent in extents])
    for scalar in algorithm.scalars:
        scalar.set_estimate(1)
    halide_internals.load_autoscheduler(name)
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(name))
