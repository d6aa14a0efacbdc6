"""`@ht.operator` and `ht.cpp_generator`."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ._compiler.errors import require_halide
from ._spec.signature import Signature

if TYPE_CHECKING:
    from ._runtime.operator import Operator


def operator(
    signature: str,
    *,
    backward: Any | Literal[False] | None = None,
    schedule: str | os.PathLike[str] | None = None,
    dtypes: Iterable[object] | None = None,
    sources: Iterable[str | os.PathLike[str]] = (),
    libraries: Iterable[str] = (),
    defaults: Mapping[str, float] | None = None,
    variants: Iterable[Mapping[str, Any]] | None = None,
    origin: Mapping[str, Sequence[int]] | None = None,
    autocast: object = None,
    memory_format: object = None,
) -> Callable[[Any], "Operator"]:
    """Turns a function or a Halide generator into a PyTorch operator, compiled on first use.

    Args:
        signature: The buffers' shapes in torch's order, such as `"x[N, H] -> out[N, H // 2]"`,
            or `"x[...] -> out[...]"` for a pointwise operator.
        backward: None derives the gradient. A generator computes it: its inputs are the forward's
            and then `d_<output>`, and its outputs are `d_<input>`. False means no gradient.
        schedule: None uses the class's `schedule` method, or else an automatic schedule.
            `"manual"` means that `generate` schedules itself. Or an autoscheduler's name, or the
            `Path` of a file from `ht.tune`.
        dtypes: The floating dtypes to offer; all four by default.
        sources: C++ files that define the generator's extern stages.
        libraries: Libraries that those files need.
        defaults: Defaults for scalars, such as `{"eps": 1e-6}`.
        variants: Values of GeneratorParams for a wheel to hold, such as `[{"radius": 2}]`.
        origin: For a generator that reads a margin, the coordinates of an output's first element,
            such as `{"out": (0, 3, 3)}`.
        autocast: Under autocast, the dtype to cast the inputs to; or `"lower"` for autocast's own.
        memory_format: `torch.preserve_format` lets results follow a channels-last input.
    """
    if not isinstance(signature, str):
        raise TypeError('ht.operator takes a signature first: @ht.operator("x[N] -> out[N]")')
    for name, value in (("dtypes", dtypes), ("sources", sources), ("libraries", libraries)):
        if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable | None):
            raise TypeError(f"ht.operator: {name} must be a list, got {value!r}")
    if isinstance(variants, str | Mapping) or not isinstance(variants, Iterable | None):
        raise TypeError(f"ht.operator: variants must be a list, got {variants!r}")
    for name, given in (("defaults", defaults), ("origin", origin)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"ht.operator: {name} must be a dict, got {given!r}")
    parsed = Signature(signature)
    require_halide()
    from ._compiler.frontend.declaration import declare
    from ._compiler.frontend.options import Options

    options = Options(defaults or {}, list(variants or ()), origin or {}, autocast, memory_format)

    def decorate(generator: Any) -> Any:
        declaration = declare(
            generator, parsed, backward, schedule, dtypes, sources, libraries, options
        )
        if "halide_torch._runtime" not in sys.modules:  # While the extension is being built.
            return declaration
        from ._runtime.user_operators import define

        return define(declaration)

    return decorate


def cpp_generator(source: str | os.PathLike[str], name: str, **params: Any) -> type:
    """A C++ generator, to pass to `ht.operator(signature)` or as its `backward=`.

    It is compiled now, against Halide's Python package, unless the cache has it.

    Args:
        source: Its file. A relative path starts at the caller's folder, or else the current one.
        name: As in `HALIDE_REGISTER_GENERATOR`.
        params: Values for its GeneratorParams. The operator takes these as keywords too.
    """
    caller = sys._getframe(1).f_globals
    beside = Path(caller.get("__file__", "")).parent / source
    path = (beside if beside.is_file() else Path(source)).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"ht.cpp_generator: no such source file: {beside}")
    require_halide()
    from ._compiler.build import cpp_generators

    return cpp_generators.cpp_generator(path, name, params, caller)
