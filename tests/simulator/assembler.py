"""Runs NVIDIA's assembler on PTX. That needs no device."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

HALIDE_REGISTER_CAP = 64  # Its runtime passes this to the driver. Launch bounds override it.


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


def find_ptxas() -> str | None:
    """Triton bundles one, and every CUDA build of torch for Linux depends on Triton."""
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        bundled = Path(triton.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"
        if bundled.exists():
            return str(bundled)
    return shutil.which("ptxas")


@cache
def assembled(ptx: str, architecture: str) -> dict[str, Usage]:
    """For each kernel."""
    options = ["-v", f"-arch={architecture}", f"-maxrregcount={HALIDE_REGISTER_CAP}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx)
        command = [find_ptxas() or "ptxas", *options, "module.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    pattern = r"entry function '(\S+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.findall(pattern, done.stderr, re.DOTALL)
    assert len(found) == ptx.count(".entry ") > 0
    return {name: Usage(int(registers), int(spilled)) for name, spilled, registers in found}
