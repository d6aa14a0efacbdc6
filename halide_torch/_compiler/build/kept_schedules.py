"""Keeps what `ht.tune` found beside the cache, under a fingerprint of its formula."""

import dataclasses
import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..._spec.schedule_files import TunedSchedule, read_schedules, write_schedules
from ..ir.expr import cast, const, is_float, walk
from ..ir.normalize import indices_of
from ..ir.printer import expression_text, program_text
from ..ir.program import Program, Requirement
from ..ir.serialization import FORMER_INDEX_LIMIT
from ..ir.simplify import simplify
from .cache import user_cache_folder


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
