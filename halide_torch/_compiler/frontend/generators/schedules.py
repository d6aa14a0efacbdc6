"""Reads a schedule that we did not make: a generator's own, or a named autoscheduler's."""

from collections.abc import Iterator, Sequence
from typing import Any

import halide as hl

from ...binding.flatbuffer import Table

_PARALLEL, _VECTORIZED, _GPU_LOOPS = 1, 2, {5, 6, 7}
_HOST_DEVICES = (0, 1)
_NAME_FIELDS = "name var func reader old outer inner at start args aligned table"


class GivenSchedule:
    def __init__(self, outputs: Sequence[Any]) -> None:
        self._pipeline = Table.pipeline(hl.serialize_pipeline(hl.Pipeline(list(outputs))))
        self._funcs = {func.name: func for func in self._pipeline.funcs}
        self._outputs = [func.name() for func in outputs]
        stages = [stage for func in self._funcs.values() for stage in _stages(func)]
        dims = [dim for stage in stages for dim in stage.dims]
        self.atomic = any(stage.atomic for stage in stages)
        self.vectorized = any(dim.for_type == _VECTORIZED for dim in dims)
        self.parallel_rvar = any(dim.for_type == _PARALLEL and dim.dim_type for dim in dims)

    def stage_on_the_host(self) -> str | None:
        for name, func in self._funcs.items():
            if func.extern:
                on_host = func.device in _HOST_DEVICES
            else:
                has_buffer = name in self._outputs or self._is_placed(func)
                launches = (_GPU_LOOPS & {d.for_type for d in s.dims} for s in _stages(func, False))
                on_host = has_buffer and not self._within_a_kernel(func) and not all(launches)
            if on_host:
                return _label(name)
        return None

    def stage_on_host_threads(self) -> str | None:
        for name, func in self._funcs.items():
            loops = {dim.for_type for stage in _stages(func) for dim in stage.dims}
            if func.schedule.asynchronous or _PARALLEL in loops:
                return _label(name)
        return None

    def _is_placed(self, func: Table) -> bool:
        return bool(func.schedule.compute.var)

    def _within_a_kernel(self, func: Table) -> bool:
        level = func.schedule.compute
        if (host := self._funcs.get(level.func)) is None:
            return False
        for stage in _stages(host):
            names = [dim.var.rpartition(".")[2] for dim in stage.dims]
            around = stage.dims[names.index(level.var) :] if level.var in names else []
            if any(dim.for_type in _GPU_LOOPS for dim in around):
                return True
        return not self._is_placed(host) or self._within_a_kernel(host)

    def text(self) -> str:
        """The same whichever numbers Halide gave its automatic names."""
        numbers: dict[str, int] = {}
        queue = list(self._outputs)  # In the order of first mention, which is not Halide's.

        def renamed(name: str) -> str:
            return ".".join(str(numbers.setdefault(p, len(numbers))) for p in name.split("."))

        def words(value: Any, is_name: bool = False) -> Iterator[str]:
            if isinstance(value, list):
                yield f"[{len(value)}"
                yield from (word for item in value for word in words(item, is_name))
            elif isinstance(value, Table):
                fields = self._fields(value, queue)
                callee = fields.get("name" if value.table_kind == "Call" else "func")
                if callee in self._funcs and callee not in queue and value.table_kind != "Level":
                    queue.append(callee)
                # Intrinsics and parameters mean something by their names.
                literal = value.table_kind == "Call" and callee not in self._funcs
                literal = bool(literal or fields.get("parameter")) and not fields.get("table")
                yield value.table_kind
                for field, item in fields.items():
                    yield from words(item, field in _NAME_FIELDS.split() and not literal)
            else:
                reserved = isinstance(value, str) and value.startswith("__")
                yield renamed(value) if is_name and not reserved else repr(value)

        funcs = [word for name in queue for word in words(self._funcs[name])]
        parameters = sorted(self._pipeline.parameters, key=lambda p: numbers.get(p.name, -1))
        return " ".join([*funcs, *words(parameters)])

    def _fields(self, table: Table, order: list[str]) -> dict[str, Any]:
        fields = dict(table.fields())
        if table.table_kind in ("Call", "Variable"):  # Their names say as much.
            del fields["func" if table.table_kind == "Call" else "domain"]
        if table.table_kind in ("Wrapper", "ExternArgument"):
            fields["func"] = (
                self._pipeline.funcs[fields["func"]].name if fields["func"] >= 0 else ""
            )
        if "wrappers" in fields:
            fields["wrappers"].sort(
                key=lambda w: order.index(w.reader) if w.reader in order else -1
            )
        return fields


def _label(name: str) -> str:
    return name.partition("$")[0]


def _stages(func: Table, specializations: bool = True) -> Iterator[Table]:
    waiting = [definition for definition in (func.pure, *func.updates) if definition is not None]
    for definition in waiting:
        branches = [s.definition for s in definition.specializations if not s.failure]
        fails_otherwise = len(branches) < len(definition.specializations)
        if specializations or not fails_otherwise:
            yield definition.schedule
        waiting += branches
