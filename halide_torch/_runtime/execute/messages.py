"""Says what a kernel found wrong in the signature's terms."""

import re

from ..._spec.operators import Layout, OperatorSpec

_OUTSIDE = re.compile(r"Input buffer (\w+) is accessed at .* in dimension (\d+)")


def with_axis_named(message: str, spec: OperatorSpec, layout: Layout) -> str:
    """Halide counts dimensions from the innermost, in the order that the kernel takes them."""
    names = [tensor.name for tensor in spec.tensors]
    if spec.pointwise or not (found := _OUTSIDE.search(message)) or found[1] not in names:
        return message
    position = names.index(found[1])
    dims = spec.tensors[position].dims or ()
    order = layout[position].order if layout else range(len(dims))
    return (
        f"{message}. That is axis {dims[order[-1 - int(found[2])]]} of '{found[1]}'. Clamp the "
        "index or use hl.BoundaryConditions; and note that Halide lists axes in reverse."
    )
