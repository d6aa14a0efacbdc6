"""Lets exported programs find the operators from `@ht.operator`.

An op's namespace is a digest of its formula, so a program never runs another than its own. Finding
the digest takes a run of generate(), which waits for the first call unless programs can be loaded.
"""

import collections
import contextlib
import functools
import json
import logging
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

from .._compiler.frontend.declaration import Declaration
from .._spec.operators import OperatorSpec
from .dispatch.definition import define_derivative, define_forward, define_front
from .dispatch.random_keys import random_keys
from .import_hooks import when_imported
from .operator import Operator

PREFIX = "halide_torch_formula_"
_LOADER = "torch.export.pt2_archive._package"  # Of exported programs, and of AOTInductor's.
_definitions: collections.Counter[int] = collections.Counter()


def once_programs_can_be_loaded(register: Callable[[], object]) -> None:
    when_imported(_LOADER, lambda _: register())


def _explain_a_missing_formula(record: logging.LogRecord) -> bool:
    """`torch.export.load` logs why it failed, and raises an error that says nothing."""
    missing = re.search(rf"resolve torch\.ops\.{PREFIX}\w+\.(\w+)", str(sys.exception()))
    if missing:
        name = re.sub("_derivative$", "", missing[1])
        raise RuntimeError(
            f"this program was exported with a formula for '{name}' that is not defined here. "
            "Import that operator first. If its formula has been edited since, restore it, or "
            "export the program again."
        )
    return True


logging.getLogger("torch.export").addFilter(_explain_a_missing_formula)


def define_former_names(
    declaration: Declaration, operator: Operator
) -> Callable[[OperatorSpec], None]:
    """Programs from halide-torch 0.2 name an op by its signature, and number its definitions.

    Returns a function that adds the names of one member of the family.
    """
    if declaration.is_function:  # 0.2 had none.
        return lambda _: None
    _definitions[number := _signature_hash(declaration)] += 1
    namespace = f"halide_torch_{number:08x}" + f"_{_definitions[number]}" * (
        _definitions[number] > 1
    )

    @functools.cache
    def add(spec: OperatorSpec) -> None:
        member = functools.partial(operator._member, dict(spec.parameters), spec.absent)

        def forward(*values: Any) -> Any:
            return member().op(*values, *random_keys(member().spec, values))

        define_forward(namespace, spec).decompose(forward)
        define_derivative(namespace, spec, False).decompose(lambda *a: member().ops.derivative(*a))
        define_derivative(namespace, spec, True).decompose(lambda *a: member().ops.traced(*a))

    if any(argument.optional for argument in declaration.spec.inputs):
        define_front(namespace, declaration.spec, operator._through_ops)
    for each in declaration.family():
        add(each.spec)
    return add


def _signature_hash(declaration: Declaration) -> int:
    spec = declaration.spec
    arguments = [[[a.name, a.dims, a.dtype] for a in side] for side in (spec.inputs, spec.outputs)]
    facts = [spec.name, arguments, spec.dtypes, spec.gradient, spec.strided]
    marks = [(a.batched, a.optional) for a in spec.inputs]
    if any(map(any, marks)) or spec.autocast or spec.preserves_format:
        facts.append([marks, spec.autocast, spec.preserves_format])
    facts += [declaration.origins] if declaration.origins else []
    # The operators from one factory differ only in what generate() captures.
    for cell in getattr(declaration.generator.generate, "__closure__", None) or ():
        with contextlib.suppress(TypeError, ValueError):  # Not plain data, or not set yet.
            facts.append(json.dumps(cell.cell_contents))
    return zlib.crc32(json.dumps(facts).encode())
