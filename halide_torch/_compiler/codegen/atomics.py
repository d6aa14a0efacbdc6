"""Halide 21's compare-and-swap loop loses updates. It is mended in PTX, and refused on the CPU.

The loop computes the new value from a second load, not from the value that it compares. When the
two differ, the swap can still succeed and drop another thread's update. Under strict_float every
atomic update of a float is such a loop.
"""

import re
from pathlib import Path
from typing import Any

import halide as hl

from ..errors import Refusal

_PTX_BUFFER = "cuda_gpu_source_kernels"
_LOOP = re.compile(
    r"(?P<label>\$\w+):[^\n]*%casloop\.start\d*\n(?P<body>(?:(?!\.cas\.).)*?)"
    r"atom(?P<space>\.\w+)?\.cas\.b(?P<bits>\d+)\s+"
    r"(?P<found>%\w+), (?P<address>\[[^\]]+\]), (?P<compared>%\w+), (?P<new>%\w+);",
    re.DOTALL,
)
_WAY_OUT = "Sum in parts with rfactor instead, or leave the stage serial."


def refuse_cpu_loops(module: Any, folder: Path) -> None:
    """For a module with a parallel RVar; only that lets two threads update one point."""
    module.compile({hl.OutputFileType.llvm_assembly: str(folder / "lowered")})
    if "cmpxchg" in (folder / "lowered").read_text():
        raise Refusal(
            "on the CPU, a parallel RVar under atomic() loses updates unless it adds integers. "
            + _WAY_OUT
        )


def mend_cuda_loops(module: Any) -> None:
    for buffer in module.buffers():
        if buffer.name().startswith(_PTX_BUFFER):
            stored = memoryview(buffer)[:-1]  # A zero ends the text.
            ptx = bytes(stored).decode()
            mended, count = _LOOP.subn(_mended, ptx)
            if count != ptx.count(".cas.") or len(mended) > len(ptx):
                raise _cuda_refusal()
            stored[:] = mended.ljust(len(ptx)).encode()


def _mended(loop: re.Match[str]) -> str:
    """Dropping the loop's comments makes room."""
    space, bits, address = loop["space"] or "", loop["bits"], loop["address"]
    found, compared, new = loop["found"], loop["compared"], loop["new"]
    body = re.sub(r"[ \t]*//.*", "", loop["body"])
    load = re.compile(rf"ld{re.escape(space)}\.b{bits}\s+(%\w+), {re.escape(address)};")
    loaded = load.findall(body)
    if not loaded:
        raise _cuda_refusal()
    if len(loaded) == 1 and _only_adds_to(loaded[0], new, body):
        # From -0.0, the new value is the term alone. One instruction adds it, and ends the loop.
        value = hex(1 << int(bits) - 1)
        swap = f"atom{space}.add.f{bits} {new}, {address}, {new}; mov.b{bits} {found}, {compared};"
    else:
        value = compared
        swap = f"atom{space}.cas.b{bits} {found}, {address}, {compared}, {new};"
    body = load.sub(rf"mov.b{bits} \1, {value};", body)
    return f"{loop['label']}:\n{body}{swap}"


def _only_adds_to(old: str, new: str, body: str) -> bool:
    term = r"[%\w]+"
    forms = (
        rf"add(\.rn)?\.f\d\d\s+{new}, ({old}, {term}|{term}, {old});",
        rf"sub(\.rn)?\.f\d\d\s+{new}, {old}, {term};",
        rf"fma\.rn\.f\d\d\s+{new}, {term}, {term}, {old};",
    )
    mentions = [len(re.findall(rf"{register}\b", body)) for register in (old, new)]
    return mentions == [2, 1] and any(re.search(form, body) for form in forms)


def _cuda_refusal() -> Refusal:
    return Refusal(f"one of its atomic updates could lose values on CUDA. {_WAY_OUT}")
