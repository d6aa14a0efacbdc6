"""A package's kernels for particular sizes and ints, each set in a library of its own."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._spec.operators import KernelId, Manifest, order_of
from ..._spec.sizes import SHORT, Specialty, widened
from ..errors import BuildError
from ..frontend.declaration import Declaration
from .ahead_of_time import compile_all
from .cache import Cache, Entry
from .first_use import current_schedules
from .kernels import KernelRequest, build_runtime
from .linking import SHARED_SUFFIX, Library

Special = dict[tuple[str, Specialty], Library]  # By operator.


def tuned_requests(declaration: Declaration, variants: Sequence[str]) -> Iterator[KernelRequest]:
    """For the sizes in its schedule file, and for those nearby."""
    spec = declaration.spec
    batches = {dims[0] for output in spec.outputs if (dims := output.dims)}
    for schedule in current_schedules(declaration) if not declaration.sources else ():
        fixed = {s for s, _, size in schedule.size_class if size <= SHORT and s not in batches}
        classes = dict.fromkeys([schedule.size_class, widened(schedule.size_class, fixed)])
        for size_class, (path, answers), target in itertools.product(
            classes, schedule.passes.items(), variants
        ):
            if schedule.covers(kernel := KernelId(spec.key, path, schedule.dtype, target)):
                yield KernelRequest(
                    declaration, kernel, size_class, schedule.constants, answers=answers
                )


def wide_requests(members: Sequence[Declaration], manifest: Manifest) -> Iterator[KernelRequest]:
    """For the calls that a narrow kernel rejects. They are rare, so one CPU variant serves all."""
    by_key = {member.spec.key: member for member in members if not member.sources}
    for kernel, (_, traits) in manifest.kernels.items():
        common = order_of(kernel.path) < 2 and kernel.target in ("baseline", "cuda")
        if traits.narrow and common and kernel.operator in by_key:
            yield KernelRequest(by_key[kernel.operator], kernel, wide=True, answers={})


def build_special(requests: Sequence[KernelRequest], cache: Cache) -> Special:
    libraries: Special = {}
    for request, outcome in zip(requests, compile_all(requests, cache), strict=True):
        if not isinstance(outcome, Entry):
            raise BuildError(f"cannot build {request.describe()}: {outcome}")
        key = (
            request.kernel.operator,
            Specialty(request.size_class, request.constants, request.wide),
        )
        empty = Library(Manifest([], {}, {}), [], build_runtime(cache))
        libraries.setdefault(key, empty).add(request.kernel, outcome)
    return libraries


def link_special(libraries: Special, folder: Path) -> None:
    """The run time takes the first that covers a call."""
    records = []
    for number, ((operator, specialty), library) in enumerate(libraries.items()):
        file = f"special{number}{SHARED_SUFFIX}"
        library.link(folder / file)
        records.append({"operator": operator, "file": file} | specialty._asdict())
    if records:
        (folder / "special.json").write_text(json.dumps(records))
