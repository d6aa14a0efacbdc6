"""Runs Python on the simulated driver, as in `python -m tests.simulator -m pytest -m cuda`."""

import importlib.util
import os
import sys
from pathlib import Path

from tests.simulator import build


def torch_has_cuda() -> bool:
    """Looks for torch's CUDA library on Linux, which is quicker than importing torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return (Path(spec.origin).parent / "lib" / "libtorch_cuda.so").exists()


def main() -> None:
    if torch_has_cuda():
        environment = build.preloading(build.driver())
    else:
        print("Running without the simulator: it needs a CUDA build of torch.", file=sys.stderr)
        environment = dict(os.environ)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
