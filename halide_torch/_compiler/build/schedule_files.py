"""What `ht.tune` found, as JSON: in a file of the user's, or beside the cache."""

import dataclasses
import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..._spec.operators import DerivativePath, KernelId
from ..._spec.sizes import Constants, SizeClass, resemble
from ..._version import VERSION
from ..ir.expr import cast, const, is_float, walk
from ..ir.normalize import indices_of
from ..ir.printer import expression_text, program_text
from ..ir.program import Program, Requirement
from ..ir.serialization import FORMER_INDEX_LIMIT
from ..ir.simplify import simplify
from .cache import user_cache_folder

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TunedSchedule:
    formula: str
    device: str  # "cpu" or "cuda".
    dtype: str
    size_class: SizeClass
    passes: dict[DerivativePath, dict[str, str]]  # Each with the decisions that it changes.
    constants: Constants = ()

    def covers(self, kernel: KernelId) -> bool:
        return (self.device == "cuda", self.dtype) == (kernel.target == "cuda", kernel.dtype)

    def answers(self, path: DerivativePath, size_class: SizeClass) -> dict[str, str]:
        """What was measured says little about sizes that are far from its own."""
        return self.passes.get(path, {}) if resemble(size_class, self.size_class) else {}


def fingerprint(program: Program) -> str:
    """Unlike the cache's keys, it leaves out our version."""
    program = dataclasses.replace(program, requirements=(*program.requirements, *_limits(program)))
    return hashlib.sha256(program_text(program).encode()).hexdigest()[:20]


def _limits(program: Program) -> Iterator[Requirement]:
    """Format 1 digests a line for each scalar in an index, though no kernel has these limits."""
    indices = indices_of(program.every_stage())
    for e in walk(indices, lambda e: () if e.op == "load" or is_float(e.type) else e.args):
        rounded = e.op == "cast" and is_float(e.args[0].type) and not (e.data or e.variables)
        if rounded or (e.op == "scalar" and e.type[-2:] in ("32", "64") and not is_float(e.type)):
            wide, limit = cast("float64", e), const(2**30, "float64")
            message = f"'{expression_text(e) if rounded else e.detail}' {FORMER_INDEX_LIMIT}"
            yield Requirement(simplify((wide > -limit) & (wide < limit)), (message,))


def kept_file(formula: str) -> Path:
    """In a folder that the cache's size limit leaves alone."""
    return user_cache_folder() / "tuned" / f"{formula}.json"


def anything_kept() -> bool:
    return kept_file("").parent.is_dir()


def read_schedules(path: Path) -> list[TunedSchedule]:
    """Raises ValueError unless it is a schedule file that this release can read."""
    try:
        data = json.loads(path.read_bytes())
        if (version := data["format"]) > FORMAT_VERSION:
            raise NotImplementedError
        return [
            TunedSchedule(
                formula=str(entry["formula"]),
                device=str(entry["device"]),
                dtype=str(entry["dtype"]),
                size_class=tuple((str(s), int(a), int(b)) for s, a, b in entry["size_class"]),
                passes={
                    tuple(map(int, each["path"])): {k: str(v) for k, v in each["answers"].items()}
                    for each in entry["passes"]
                },
                constants=tuple((str(name), int(v)) for name, v in entry.get("constants", ())),
            )
            for entry in data["schedules"]
        ]
    except NotImplementedError:
        raise ValueError(
            f"{path} has format version {version}, but halide-torch {VERSION} reads up to version "
            f"{FORMAT_VERSION}; upgrade halide-torch"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a schedule file from ht.tune ({error!r})") from None


def kept_schedules(formula: str) -> list[TunedSchedule]:
    """A damaged file counts as none, as any of the cache's does."""
    try:
        return read_schedules(kept_file(formula))
    except (OSError, ValueError):
        return []


def keep(schedule: TunedSchedule) -> None:
    file = kept_file(schedule.formula)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_schedules(file, schedule, kept_schedules(schedule.formula))
    except OSError as error:
        warnings.warn(f"cannot keep the schedule in {file.parent} ({error.strerror})", stacklevel=2)


def write_schedules(path: Path, new: TunedSchedule, earlier: Iterable[TunedSchedule]) -> None:
    """The earlier ones stay, if they are for other formulas, devices or dtypes."""
    latest = {(each.formula, each.device, each.dtype): each for each in (*earlier, new)}
    entries = [
        dataclasses.asdict(each)
        | {"passes": [{"path": p, "answers": answers} for p, answers in each.passes.items()]}
        for each in latest.values()
    ]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, path.name)
        whole.write_text(json.dumps({"format": FORMAT_VERSION, "schedules": entries}) + "\n")
        os.replace(whole, path)
