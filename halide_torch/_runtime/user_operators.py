"""Operators from `@ht.operator`, whose kernels are compiled when first called."""

import collections
import contextlib
import functools
import json
import zlib
from collections.abc import Mapping, Sequence

from .._spec import KernelId
from ..compiler import first_use
from ..compiler.declaration import Declaration
from ..compiler.description import describe_algorithm
from ..compiler.errors import Refusal
from ..compiler.isolation import run_isolated
from ..compiler.verification import Example
from .kernels import Kernel, open_library
from .operator import Operator
from .registration import Registration

_definitions: collections.Counter[str] = collections.Counter()


class _FirstUse:
    fuses_gradients = True

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self._first: tuple[str, str] | None = None  # A dtype, and the algorithm for it.
        self._refusals: dict[KernelId, str] = {}

    def find(self, wanted: KernelId, sizes: Mapping[str, int], scalars: Sequence[float]) -> Kernel:
        if wanted in self._refusals:
            raise Refusal(self._refusals[wanted])
        self._check_unchanged(wanted.dtype)
        declaration, example = self._declaration, Example(sizes, tuple(scalars))
        try:
            library = first_use.build_shared_library(declaration, wanted, example)
        except Refusal as refusal:
            self._refusals[wanted] = str(refusal)
            raise
        kernel = open_library(library).kernels[wanted]
        if not wanted.path and declaration.autoscheduler(wanted.target):
            tuned = first_use.build_autoscheduled_library(declaration, wanted, example, library)
            if tuned:
                return open_library(tuned).kernels[wanted]._replace(fallback=kernel)
        return kernel

    def _check_unchanged(self, dtype: str) -> None:
        """generate() runs anew for each kernel, and a gradient must be that of the forward pass."""
        dtype = self._first[0] if self._first else dtype
        describe = functools.partial(describe_algorithm, self._declaration, dtype)
        ((_, algorithm),) = run_isolated([describe])
        if isinstance(algorithm, str):  # A failure is for the build to report.
            self._first = self._first or (dtype, algorithm)
            if algorithm != self._first[1]:
                raise RuntimeError(
                    f"{self._declaration.spec.name}: what generate() computes has changed since "
                    "the operator's first use; define the operator again"
                )


class _DeclaredOperator(Operator):
    _declaration: Declaration


def _stable_hash(declaration: Declaration) -> int:
    """Exported programs hold it, so it must be the same in every release."""
    spec = declaration.spec
    arguments = [[[a.name, a.dims, a.dtype] for a in side] for side in (spec.inputs, spec.outputs)]
    facts = [spec.name, arguments, spec.dtypes, spec.gradient, spec.strided]
    # The operators from one factory differ only in what generate() captures.
    for cell in getattr(declaration.generator.generate, "__closure__", None) or ():
        with contextlib.suppress(TypeError, ValueError):  # Not plain data, or not set yet.
            facts.append(json.dumps(cell.cell_contents))
    return zlib.crc32(json.dumps(facts).encode())


def define(declaration: Declaration) -> Operator:
    # torch.compile caches graphs by the op's name, and autograd graphs outlive a definition, so
    # each spec and each redefinition gets a namespace of its own.
    namespace = f"halide_torch_{_stable_hash(declaration):08x}"
    _definitions[namespace] += 1
    if _definitions[namespace] > 1:
        namespace += f"_{_definitions[namespace]}"
    written = declaration.generator.__base__
    operator = _DeclaredOperator(
        Registration(namespace, declaration.spec, _FirstUse(declaration)),
        written.__module__,
        written.__qualname__,
        written.__doc__,
    )
    operator._declaration = declaration
    return operator
