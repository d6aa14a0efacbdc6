"""Compiles CUDA C to PTX. That needs neither a GPU nor a toolkit."""

import ctypes
import functools
import re
from pathlib import Path

from ..errors import BuildError, Refusal

HEADERS = [Path(__file__).parents[2] / "csrc" / name for name in ("arithmetic.h", "teams.cuh")]
# The printer fuses products itself. The cache would need a driver.
_OPTIONS = (b"-arch=compute_75", b"-std=c++17", b"--fmad=false", b"--no-cache", b"-w")
# A driver rejects PTX that is newer than itself. These kernels use nothing past this version.
_OLDEST = ".version 7.0\n.target sm_70"


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        raise Refusal('CUDA kernels need NVRTC: pip install "halide-torch[compiler]"') from error


def ptx_of(source: str) -> str:
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    text = "".join(header.read_text() for header in HEADERS).replace("#pragma once", "") + source
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    options = (ctypes.c_char_p * len(_OPTIONS))(*_OPTIONS)
    product = "ProgramLog" if nvrtc.nvrtcCompileProgram(program, len(options), options) else "PTX"
    getattr(nvrtc, f"nvrtcGet{product}Size")(program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{product}")(program, result)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if product != "PTX":
        raise BuildError(f"NVRTC failed:\n{result.value.decode()[:4000]}")
    ptx = re.sub(r"^\.version .*\n\.target .*", _OLDEST, result.value.decode(), flags=re.MULTILINE)
    ptx = re.sub(r'\.pragma "used_bytes_mask.*', "", ptx)  # A hint, from version 8.3.
    return re.sub(r"[ \t]+", " ", ptx)
