"""Every use of the private parts of Halide's Python binding."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import halide as hl
from halide import _generator_helpers as helpers

from .errors import ScheduleIgnored

_SCHEDULING_METHODS = """
    align_bounds align_extent align_storage allow_race_conditions always_partition
    always_partition_all async_ atomic bound bound_extent bound_storage compute_at compute_inline
    compute_root compute_with fold_storage fuse gpu gpu_blocks gpu_lanes gpu_single_thread
    gpu_threads gpu_tile hoist_storage hoist_storage_root memoize never_partition
    never_partition_all parallel partition prefetch rename reorder reorder_storage ring_buffer
    serial specialize specialize_fail split store_at store_in store_root tile unroll vectorize
"""


def generator_name(generator: Any) -> str | None:
    name: str | None = getattr(generator, "_halide_registered_name", None)
    return name


def allow_redefinition(generator: Any) -> None:
    """Outside an interactive session, Halide refuses a name that it has seen."""
    helpers._python_generators.pop(generator_name(generator), None)


def declared_members(generator: Any) -> dict[str, tuple[Any, Any, int]]:
    """Each input and output in order, with its type (or None) and its rank (or -1)."""
    members = {}
    for name, member in helpers._unsorted_cls_dir(generator):
        if isinstance(member, hl.InputBuffer | hl.InputScalar | hl.OutputBuffer):
            types, rank = member._get_types_and_dimensions()
            if len(types) > 1:
                raise ValueError(f"'{name}' is a Tuple; declare one output for each of its values")
            members[name] = (member, types[0] if types else None, rank)
    return members


def run_generator(generator: Any, target: Any, members: Mapping[str, Any]) -> Any:
    """Runs generate() on our own inputs and outputs, and returns the instance."""
    with hl.GeneratorContext(target):
        instance = generator()
        instance._advance_to_stage(helpers._Stage.gp_replaced)
        vars(instance).update(members)
        instance.generate()
    return instance


def requirements(instance: Any) -> list[tuple[Any, list[Any]]]:
    return list(instance._pipeline_requirements)


def as_argument(parameter: Any) -> Any:
    return parameter.parameter()._to_argument()


@contextlib.contextmanager
def scheduling_ignored() -> Iterator[None]:
    """Halide cannot undo a schedule, and one made for the forward pass breaks its derivatives."""
    with contextlib.ExitStack() as patches:
        for owner in (hl.Func, hl.Stage):
            for method in _SCHEDULING_METHODS.split():
                if hasattr(owner, method):
                    patches.enter_context(mock.patch.object(owner, method, _unchanged))
        patches.enter_context(mock.patch.object(hl.Stage, "rfactor", mock.MagicMock()))
        yield


def _unchanged(self: Any, *_: Any, **__: Any) -> Any:
    message = 'the schedule in generate() is not used; pass schedule="manual" to keep it'
    warnings.warn(message, ScheduleIgnored, stacklevel=1)
    return self


def load_autoscheduler(name: str) -> None:
    pattern = {"win32": "{}.dll"}.get(sys.platform, "lib{}.so")
    filename = pattern.format(f"autoschedule_{name.lower()}")
    hl.load_plugin(str(next(Path(hl.install_dir()).rglob(filename))))


def rvar_extent(func: Any, update: Any, rvar: Any) -> Any:
    """For that update's schedule. `Func.rvars` gives no bounds, so this is lowering's own name."""
    return hl.Expr(hl.Var(f"{func.name()}.s{update + 1}.{rvar.name()}.loop_extent"))
