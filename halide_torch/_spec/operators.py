"""What the compiler tells the run time about an operator. Imports neither torch nor Halide."""

import base64
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

# Covers this module's JSON, csrc/library.h and the order of a kernel's parameters.
FORMAT_VERSION = 4
RELEASED_FORMATS = (1, 3, FORMAT_VERSION)

HALF_DTYPES = ("float16", "bfloat16")
FLOATING_DTYPES = (*HALF_DTYPES, "float32", "float64")
POINTWISE = ("...",)
# The hidden inputs of a formula with random numbers; see frontend/generators/randomness.py.
DRAWN_KEYS, ITEM_NUMBERS = "halide_torch_keys", "halide_torch_items"
# What a kernel says of a call that needs the wide one; see _compiler/ir/widths.py.
TOO_NARROW = "these sizes and ints are past what its kernel was built for"

# Names a pass: () is the operator. A positive step takes the vector-Jacobian product for the
# tensors whose bits it sets. A negative one gives those, and every output, a leading dimension.
DerivativePath: TypeAlias = tuple[int, ...]
Constant: TypeAlias = bool | int | float | str
# The generator's coordinates of each output's first element, in torch's order; or none.
Origins: TypeAlias = tuple[tuple[int, ...], ...]

# A CPU that has one of these has those before it.
CPU_VARIANTS = ("baseline", "avx2", "avx512")

_Item = TypeVar("_Item")


def mask_of(flags: Iterable[bool]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def bits_of(mask: int) -> list[int]:
    return [1 << index for index in range(mask.bit_length()) if mask >> index & 1]


def order_of(path: DerivativePath) -> int:
    return sum(step > 0 for step in path)


def batch_symbol(path: DerivativePath) -> str:
    """Of the dimension that its last step adds."""
    return f"_batch{len(path) - order_of(path)}"


def with_gradients(path: DerivativePath, mask: int) -> DerivativePath:
    """With another mask at its last derivative."""
    last = last_derivative(path)
    return (*path[:last], mask, *path[last + 1 :])


def last_derivative(path: DerivativePath) -> int:
    return max(position for position, step in enumerate(path) if step > 0)


def masked(items: Sequence[_Item], mask: int) -> list[_Item]:
    return [item for index, item in enumerate(items) if mask >> index & 1]


@dataclass(frozen=True)
class Argument:
    name: str
    dims: tuple[str, ...] | None  # None for a scalar.
    dtype: str | None  # None for the caller's floating dtype.
    batched: bool = False  # Any number of dimensions come before `dims`.
    optional: bool = False
    default: Constant | None = None
    saved: bool = False  # An output that backward gets again, in the place of its gradient.

    @property
    def floating(self) -> bool:
        return self.dtype is None or self.dtype in FLOATING_DTYPES

    @property
    def hidden(self) -> bool:
        return self.name in (DRAWN_KEYS, ITEM_NUMBERS)

    @property
    def python_type(self) -> str:
        if self.dims is not None:
            return "Tensor"
        return "float" if self.floating else "bool" if self.dtype == "bool" else "int"


class Saved(NamedTuple):
    """One component of a Program's stage, as a further output."""

    stage: str
    component: int
    output: Argument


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
    shape_ints: tuple[str, ...] = ()  # The scalars that its outputs' dimensions name.
    autocast: str | None = None  # A dtype, or "lower".
    preserves_format: bool = False
    # Each set of GeneratorParams and of absent inputs is an operator of its own, in one family.
    family: str = ""
    parameters: tuple[tuple[str, Constant], ...] = ()
    absent: tuple[str, ...] = ()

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

    @functools.cached_property
    def defaulted(self) -> list[Argument]:
        """The last inputs, which a call may leave out."""
        backwards = reversed(self.inputs)
        return [*itertools.takewhile(lambda a: a.optional or a.default is not None, backwards)][
            ::-1
        ]

    @functools.cached_property
    def own_batch(self) -> DerivativePath:
        """The step that stands for its `...` dimensions, flattened into one."""
        mask = mask_of(tensor.batched for tensor in self.tensors)
        return (-mask,) if mask else ()

    @property
    def item(self) -> "OperatorSpec":
        """Without its `...` dimensions."""
        inputs, outputs = (
            tuple(dataclasses.replace(argument, batched=False) for argument in side)
            for side in (self.inputs, self.outputs)
        )
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)

    @property
    def public(self) -> "OperatorSpec":
        """Without its hidden inputs."""
        inputs = tuple(argument for argument in self.inputs if not argument.hidden)
        if inputs == self.inputs:
            return self
        overload = self.overload.removesuffix("keyed").removesuffix("_")
        return dataclasses.replace(self, inputs=inputs, overload=overload)

    def with_hidden(self, names: Iterable[str]) -> "OperatorSpec":
        dims = POINTWISE if self.pointwise else ()
        hidden = [Argument(name, dims, "int64", bool(self.own_batch)) for name in sorted(names)]
        if not hidden:
            return self
        overload, family = f"{self.overload}_keyed".lstrip("_"), self.family or self.key
        inputs = (*self.inputs, *hidden)
        return dataclasses.replace(self, inputs=inputs, overload=overload, family=family)

    def saving(self, saved: Iterable[Saved]) -> "OperatorSpec":
        return dataclasses.replace(self, outputs=(*self.outputs, *(each.output for each in saved)))

    def kernel_dtype(self, dtype: str) -> str:
        return "float32" if dtype in HALF_DTYPES and not self.strided else dtype

    def derivative(self, path: DerivativePath) -> "OperatorSpec":
        spec = self
        for end, step in enumerate(path, start=1):
            if step > 0:
                spec = spec._with_gradients(step, order_of(path[:end]))
            else:
                spec = spec._with_batch(-step, batch_symbol(path[:end]))
        return spec

    def _with_gradients(self, mask: int, order: int) -> "OperatorSpec":
        """Adds an input for each floating output, and returns the chosen gradients."""

        def gradient_of(argument: Argument) -> Argument:
            return dataclasses.replace(argument, name=f"grad{order}_{argument.name}")

        upstream = [gradient_of(output) for output in self.outputs if output.floating]
        return dataclasses.replace(
            self,
            inputs=(*self.inputs, *upstream),
            outputs=tuple(map(gradient_of, masked(self.tensors, mask))),
            # Wheels hold their second derivatives as kernels of one dense dimension.
            strided=self.strided and order == 1,
        )

    def _with_batch(self, mask: int, symbol: str) -> "OperatorSpec":
        def longer(argument: Argument) -> Argument:
            return dataclasses.replace(
                argument, dims=(symbol, *(argument.dims or ())), batched=False
            )

        chosen = masked(self.tensors, mask)
        inputs = tuple(
            longer(argument) if argument in chosen else argument for argument in self.inputs
        )
        return dataclasses.replace(self, inputs=inputs, outputs=tuple(map(longer, self.outputs)))


class KernelId(NamedTuple):
    operator: str  # OperatorSpec.key
    path: DerivativePath
    dtype: str
    target: str  # A key of codegen.targets.FEATURES.


class Arrangement(NamedTuple):
    """How one tensor lies in memory, for a kernel that is compiled to take it as it is."""

    order: tuple[int, ...]  # Its dimensions, the dense one last.
    packed: bool  # Its short rows follow one another with no gap.


Layout: TypeAlias = tuple[Arrangement, ...]  # For each tensor and each output; or for none.


def unless_usual(layout: Layout, inputs: int) -> Layout:
    usual = all(each.order == tuple(sorted(each.order)) for each in layout)
    return () if usual and not any(each.packed for each in layout[:inputs]) else layout


class KernelTraits(NamedTuple):
    unit_stride: bool  # Its inputs' last dimension must be dense.
    aligned: bool  # Its inputs must be contiguous and start on 16 bytes.
    atomic: bool  # Its result depends on the order in which threads run.
    all_gradients: bool  # It writes every input's gradient, whichever were asked for.
    origins: Origins = ()  # Where it expects its outputs to start.
    narrow: bool = False  # It may reject a call of no unusual size, which the wide kernel takes.
    vectors: int = 0  # A mask of the inputs whose rows must be dense and start on 16 bytes.
    flat: bool = False  # It sees one dense dimension, though its operator is strided.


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


class ProgramId(NamedTuple):
    operator: str
    backward: bool  # Whether it is the hand-written backward generator's.
    dtype: str
    target: str


@dataclass
class Manifest:
    operators: list[OperatorSpec]
    kernels: dict[KernelId, tuple[int, KernelTraits]]  # With the index in the library's table.
    refusals: dict[KernelId, str]  # Kernels that could not be built, and why.
    tables: dict[KernelId, tuple[Table, ...]] = dataclasses.field(default_factory=dict)
    # From which further kernels can be compiled; see _compiler/ir/serialization.py.
    programs: dict[ProgramId, str] = dataclasses.field(default_factory=dict)
    self_scheduled: list[str] = dataclasses.field(default_factory=list)  # Operators, by key.
    docs: dict[str, str] = dataclasses.field(default_factory=dict)

    def to_json(self) -> str:
        texts = list(dict.fromkeys(self.programs.values()))
        return json.dumps(
            {
                "format": FORMAT_VERSION,
                "operators": list(map(dataclasses.asdict, self.operators)),
                "kernels": list(self.kernels.items()),
                "refusals": list(self.refusals.items()),
                "tables": list(self.tables.items()),
                "programs": [(key, texts.index(text)) for key, text in self.programs.items()],
                "program_texts": texts,
                "self_scheduled": self.self_scheduled,
                "docs": self.docs,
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
            {ProgramId(*key): data["program_texts"][i] for key, i in data.get("programs", [])},
            data.get("self_scheduled", []),
            data.get("docs", {}),
        )
