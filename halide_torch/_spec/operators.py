"""What the compiler tells the run time about an operator. Imports neither torch nor Halide."""

import base64
import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

# Covers this module's JSON, csrc/library.h and the order of a kernel's parameters. Version 2 adds
# tables, and a library without any is still written as version 1, which every release reads.
FORMAT_VERSION = 2

HALF_DTYPES = ("float16", "bfloat16")
FLOATING_DTYPES = (*HALF_DTYPES, "float32", "float64")
POINTWISE = ("...",)

# Names a derivative: () is the operator, and each further step takes the vector-Jacobian product
# for the tensors whose bits it sets.
DerivativePath: TypeAlias = tuple[int, ...]

_Item = TypeVar("_Item")


def mask_of(flags: Iterable[bool]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def bits_of(mask: int) -> list[int]:
    return [1 << index for index in range(mask.bit_length()) if mask >> index & 1]


def masked(items: Sequence[_Item], mask: int) -> list[_Item]:
    return [item for index, item in enumerate(items) if mask >> index & 1]


@dataclass(frozen=True)
class Argument:
    name: str
    dims: tuple[str, ...] | None  # None for a scalar.
    dtype: str | None  # None for the caller's floating dtype.

    @property
    def floating(self) -> bool:
        return self.dtype is None or self.dtype in FLOATING_DTYPES

    @property
    def python_type(self) -> str:
        if self.dims is not None:
            return "Tensor"
        return "float" if self.floating else "bool" if self.dtype == "bool" else "int"


@dataclass(frozen=True)
class OperatorSpec:
    name: str
    overload: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    dtypes: tuple[str, ...]
    # Where the first derivative comes from: the formula, a generator, `partials`, nowhere.
    gradient: Literal["derived", "manual", "partials", "none"]
    # For a sum of products: the input that is each tensor's partial derivative, or None for 1.
    partials: tuple[str | None, ...] | None
    # Its kernels take any strides and half types, through csrc/pointwise.h.
    strided: bool

    @property
    def key(self) -> str:
        return f"{self.name}_{self.overload}" if self.overload else self.name

    @property
    def pointwise(self) -> bool:
        return self.outputs[0].dims == POINTWISE

    @functools.cached_property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.inputs if argument.dims is not None]

    @functools.cached_property
    def scalars(self) -> list[Argument]:
        return [argument for argument in self.inputs if argument.dims is None]

    def kernel_dtype(self, dtype: str) -> str:
        return "float32" if dtype in HALF_DTYPES and not self.strided else dtype

    def derivative(self, path: DerivativePath) -> "OperatorSpec":
        """Each step adds an input for each floating output, and returns the chosen gradients."""
        spec = self
        for order, mask in enumerate(path, start=1):

            def gradient_of(argument: Argument, order: int = order) -> Argument:
                return dataclasses.replace(argument, name=f"grad{order}_{argument.name}")

            upstream = [gradient_of(output) for output in spec.outputs if output.floating]
            spec = dataclasses.replace(
                spec,
                inputs=(*spec.inputs, *upstream),
                outputs=tuple(map(gradient_of, masked(spec.tensors, mask))),
                # Wheels hold their second derivatives as kernels of one dense dimension.
                strided=spec.strided and order == 1,
            )
        return spec


class KernelId(NamedTuple):
    operator: str  # OperatorSpec.key
    path: DerivativePath
    dtype: str
    target: str  # A key of codegen.targets.FEATURES.


class KernelTraits(NamedTuple):
    unit_stride: bool  # Its inputs' last dimension must be dense.
    aligned: bool  # Its inputs must be contiguous and start on 16 bytes.
    atomic: bool  # Its result depends on the order in which threads run.
    all_gradients: bool  # It writes every input's gradient, whichever were asked for.


class Table(NamedTuple):
    """Constants from a generator, which a CUDA kernel takes after its tensors."""

    dtype: str
    shape: tuple[int, ...]
    encoded: str

    @staticmethod
    def of(dtype: str, shape: tuple[int, ...], contents: bytes) -> "Table":
        return Table(dtype, shape, base64.b64encode(contents).decode())

    def contents(self) -> bytes:
        return base64.b64decode(self.encoded)


@dataclass
class Manifest:
    operators: list[OperatorSpec]
    kernels: dict[KernelId, tuple[int, KernelTraits]]  # With the index in the library's table.
    refusals: dict[KernelId, str]  # Kernels that could not be built, and why.
    tables: dict[KernelId, tuple[Table, ...]] = dataclasses.field(default_factory=dict)

    @property
    def format_version(self) -> int:
        return FORMAT_VERSION if self.tables else 1

    def to_json(self) -> str:
        return json.dumps(
            {
                "format": self.format_version,
                "operators": [dataclasses.asdict(spec) for spec in self.operators],
                "kernels": list(self.kernels.items()),
                "refusals": list(self.refusals.items()),
                "tables": list(self.tables.items()),
            }
        )

    @staticmethod
    def from_json(text: str) -> "Manifest":
        data = json.loads(text)

        def frozen(value: Any) -> Any:
            if isinstance(value, dict):
                return Argument(**{field: frozen(item) for field, item in value.items()})
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return Manifest(
            [
                OperatorSpec(**{field: frozen(value) for field, value in spec.items()})
                for spec in data["operators"]
            ],
            {
                KernelId(*kernel): (index, KernelTraits(*traits))
                for kernel, (index, traits) in frozen(data["kernels"])
            },
            {KernelId(*kernel): reason for kernel, reason in frozen(data["refusals"])},
            {
                KernelId(*kernel): tuple(Table(*table) for table in tables)
                for kernel, tables in frozen(data.get("tables", []))
            },
        )
