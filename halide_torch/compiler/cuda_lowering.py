"""Lowers a pipeline for CUDA, and refuses one that would break the handoff."""

import re
from pathlib import Path
from typing import Any

import halide as hl

from .._spec import KernelTraits
from .algorithm import Algorithm
from .atomics import mend_cuda_loops
from .errors import Refusal

_KERNEL_TEXT = re.compile("cuda_buf|cuda_gpu_source_kernels")  # Halide's own Buffers, for the PTX.
_BUFFER = r"(?:\(.*?\))?(\w+)[\w$]*\.buffer"  # Halide makes a name unique with a $.
_WRITTEN_ON_HOST = re.compile(rf"_halide_buffer_set_host_dirty\({_BUFFER}, \(uint1\)1")
_READ_ON_HOST = re.compile(rf"halide_copy_to_host\({_BUFFER}")


def lower_for_cuda(
    pipeline: Any,
    algorithm: Algorithm,
    arguments: list[Any],
    name: str,
    target: Any,
    folder: Path,
    traits: KernelTraits,
) -> tuple[Any, KernelTraits]:
    def lower() -> tuple[Any, str]:
        pipeline.invalidate_cache()
        module = pipeline.compile_to_module(arguments, name, target)
        module.compile({hl.OutputFileType.conceptual_stmt: str(folder / "lowered")})
        return module, (folder / "lowered").read_text()

    # A scalar load costs a GPU the same at any stride, so only vector code needs its inputs copied.
    dense = [buffer for buffer in algorithm.buffers if buffer.dimensions() and traits.unit_stride]
    for buffer in dense:
        buffer.dim(0).set_stride(hl.Expr())
    module, statement = lower()
    vectorized = traits.unit_stride and "ramp(" in statement
    if vectorized:
        for buffer in dense:
            buffer.dim(0).set_stride(1)
        module, statement = lower()

    embedded = [b.name() for b in module.buffers() if not _KERNEL_TEXT.match(b.name())]
    if embedded:
        raise Refusal(
            f"it embeds the Buffer '{embedded[0]}', which Halide would upload to one device only; "
            "pass it as an input. The CPU operator still works."
        )
    on_host = _WRITTEN_ON_HOST.search(statement) or _READ_ON_HOST.search(statement)
    if on_host:
        raise Refusal(
            f"the stage '{on_host[1]}' is computed or read on the host, which needs a copy and a "
            "synchronization on every call. Give every stage a GPU schedule, or return "
            "NotImplemented from schedule() when self.target().has_gpu_feature(). The CPU "
            "operator still works."
        )
    if atomic := bool(re.search(r"^\s*atomic\b", statement, re.MULTILINE)):
        mend_cuda_loops(module)
    return module, traits._replace(unit_stride=vectorized, aligned=vectorized, atomic=atomic)
