"""`@ht.operator`."""

import os
import sys
from collections.abc import Callable, Iterable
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
) -> Callable[[type], "Operator"]:
    """Turns a Halide generator into a PyTorch operator, compiled on first use.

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
    """
    if not isinstance(signature, str):
        raise TypeError('ht.operator takes a signature first: @ht.operator("x[N] -> out[N]")')
    for name, value in (("dtypes", dtypes), ("sources", sources), ("libraries", libraries)):
        if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable | None):
            raise TypeError(f"ht.operator: {name} must be a list, got {value!r}")
    parsed = Signature(signature)
    require_halide()
    from ._compiler.frontend.declaration import declare

    def decorate(generator: type) -> Any:
        declaration = declare(generator, parsed, backward, schedule, dtypes, sources, libraries)
        if "halide_torch._runtime" not in sys.modules:  # While the extension is being built.
            return declaration
        from ._runtime.user_operators import define

        return define(declaration)

    return decorate
