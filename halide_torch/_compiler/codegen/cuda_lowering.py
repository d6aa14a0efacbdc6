"""Lowers a pipeline for CUDA, and refuses one that would break the handoff."""

import re
import tempfile
from pathlib import Path
from typing import Any

import halide as hl

from ..._spec.operators import KernelTraits
from ..errors import Refusal
from ..frontend.generators.schedules import GivenSchedule
from .atomics import mend_cuda_loops
from .pipelines import Pipeline

_KERNEL_TEXT = ("cuda_buf", "cuda_gpu_source_kernels")  # Halide's own Buffers, for the PTX.
_KERNEL = re.compile(r"^( *)gpu_block<.*?^\1}", re.MULTILINE | re.DOTALL)
_STILL_WORKS = "The CPU operator still works."


def lower_for_cuda(
    pipeline: Pipeline, name: str, target: Any, traits: KernelTraits
) -> tuple[Any, KernelTraits]:
    given = GivenSchedule(pipeline.outputs) if pipeline.given else None
    if given:
        _refuse_host_stages(given)
    # A scalar load costs a GPU the same at any stride, so only vector code needs its inputs copied.
    vectorized = traits.unit_stride and bool(given and given.vectorized)
    for buffer in pipeline.interface.buffers.values():
        if buffer.dimensions() and not vectorized:
            buffer.dim(0).set_stride(hl.Expr())
    module = pipeline.lower(name, target)
    if embedded := [b.name() for b in module.buffers() if not b.name().startswith(_KERNEL_TEXT)]:
        raise Refusal(
            f"it embeds the Buffer '{embedded[0]}', which Halide would upload to one device only; "
            f"pass it as an input, or leave CUDA to the automatic schedule. {_STILL_WORKS}"
        )
    if given:
        _refuse_host_reads(module)
    if atomic := bool(given and given.atomic):
        mend_cuda_loops(module)
    return module, traits._replace(unit_stride=vectorized, aligned=vectorized, atomic=atomic)


def _refuse_host_reads(module: Any) -> None:
    """To skip a stage, Halide may test a value before any kernel, where it cannot be read."""
    with tempfile.TemporaryDirectory() as folder:
        module.compile({hl.OutputFileType.conceptual_stmt: str(file := Path(folder, "lowered"))})
        on_the_host = _KERNEL.sub("", file.read_text())
    if read := re.search(r"let \S+\.(?:used|loaded) = .*?([\w$.]+)\[", on_the_host):
        raise Refusal(
            f"Halide would read '{read[1]}' on the host, to decide whether a stage is needed. Use "
            f"hl.select in place of RDom.where, or pass that value as a scalar. {_STILL_WORKS}"
        )


def _refuse_host_stages(given: GivenSchedule) -> None:
    if stage := given.stage_on_the_host():
        raise Refusal(
            f"the stage '{stage}' is computed or read on the host, which needs a copy and a "
            "synchronization on every call. Give every stage a GPU schedule, or return "
            f"NotImplemented from schedule() when self.target().has_gpu_feature(). {_STILL_WORKS}"
        )
    if stage := given.stage_on_host_threads():
        raise Refusal(
            f"the stage '{stage}' is parallel() or async_() around a GPU stage, but only the "
            f"caller's thread has torch's stream. Use gpu_blocks() instead. {_STILL_WORKS}"
        )
