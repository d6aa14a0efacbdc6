"""Runs the generators in generators/, and writes the libraries that the extension links."""

import argparse
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=PROJECT / "build" / "ops")
    parser.add_argument("-j", "--jobs", type=int, help="processes to run; one per core by default")
    parser.add_argument(
        "--emit",
        nargs="+",
        default=[],
        choices=["stmt", "assembly", "ptx"],
        help="also write these beside each library, for reading",
    )
    parser.add_argument("--check", action="store_true", help="only exit with 1 if a build is due")
    options = parser.parse_args()

    # An extension from an earlier build would load torch, and may be the very thing to mend.
    sys.modules["halide_torch._C"] = None  # type: ignore[assignment]
    sys.path.insert(0, str(PROJECT))
    from halide_torch._compiler.build import extension
    from halide_torch._compiler.errors import BuildError

    output = options.output.resolve()
    if options.emit or not extension.is_current(PROJECT, output):
        if options.check:
            sys.exit(1)
        try:
            extension.generate(PROJECT, output, sorted(options.emit), options.jobs)
        except (BuildError, ImportError) as error:
            sys.exit(f"error: {error}")
    print(f"The operators in {output} are up to date.")


if __name__ == "__main__":
    main()
