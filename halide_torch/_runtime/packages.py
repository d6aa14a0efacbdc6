"""Loads the operators of a wheel from `halide-torch build`.

Every such wheel calls `load_package` by this name, so it must keep its place and its arguments.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._spec.operators import FORMAT_VERSION, RELEASED_FORMATS, Constant
from .._version import VERSION
from .dispatch.registration import Registration
from .execute.kernels import open_library
from .execute.packaged import PackagedKernels
from .operator import Operator

_loaded: dict[str, dict[str, Operator]] = {}


def load_package(name: str, file: str, format_version: int, built_with: str) -> dict[str, Operator]:
    if format_version not in RELEASED_FORMATS:
        cure = "upgrade halide-torch" if format_version > FORMAT_VERSION else "build it again"
        raise ImportError(
            f"{name} has format version {format_version}, from halide-torch {built_with}, but "
            f"halide-torch {VERSION} reads the versions {RELEASED_FORMATS}; {cure}"
        )
    if name not in _loaded:
        folder = Path(file).parent
        library = open_library(next(folder.glob("kernels.*")))
        families: dict[str, list[Registration]] = {}
        for spec in library.manifest.operators:  # Each family starts with its whole member.
            member = Registration(
                name.replace(".", "_"), spec, PackagedKernels(spec, library, folder)
            )
            families.setdefault(spec.family or spec.key, []).append(member)
        _loaded[name] = {
            key: Operator(
                members[0].spec.public,
                functools.partial(_held, members),
                lambda each: each[0].namespace,
                name,
                key,
                library.manifest.docs.get(members[0].spec.key),
            )
            for key, members in families.items()
        }
        for operator in _loaded[name].values():
            operator._find_op()  # So that torch.ops has it.
    return _loaded[name]


def _held(
    members: Sequence[Registration], parameters: Mapping[str, Constant], absent: Sequence[str]
) -> Registration:
    for member in members:
        if (dict(member.spec.parameters), member.spec.absent) == (parameters, tuple(absent)):
            return member
    held = [dict(member.spec.parameters) for member in members if not member.spec.absent]
    raise NotImplementedError(
        f"{members[0].spec.name}: its wheel holds {held}, but not {dict(parameters)}; add that to "
        "variants= and build the wheel again"
    )
