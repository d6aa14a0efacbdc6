"""Strides: those of a pointwise result, and whether two tensors share memory."""

from collections.abc import Sequence

from torch import Tensor


def holds(condition: bool) -> bool:
    """False if a traced size depends on data, so that the real call has the last word."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def broadcast_strides(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    missing = len(shape) - tensor.dim()
    spans = zip(tensor.shape, tensor.stride(), shape[missing:], strict=True)
    return [0] * missing + [0 if holds(size != full) else step for size, step, full in spans]


def output_strides(shape: Sequence[int], tensors: Sequence[Tensor]) -> list[int]:
    """Dense strides in the order that torch's own pointwise operators choose.

    Two dimensions are ordered by the first tensor that is broadcast along neither. The sizes may
    be symbolic.
    """
    given = [broadcast_strides(tensor, shape) for tensor in tensors]

    def compare(inner: int, outer: int) -> int:
        for strides in given:
            if holds(strides[inner] == 0) or holds(strides[outer] == 0):
                continue
            if holds(strides[inner] < strides[outer]):
                return -1
            if holds(strides[inner] > strides[outer]):
                return 1
            if holds(strides[inner] == strides[outer]) and holds(shape[inner] > shape[outer]):
                return 1
        return 0

    # An insertion sort, since "no preference" does not make the comparison an ordering.
    order = list(reversed(range(len(shape))))
    for position in range(1, len(order)):
        moving = position
        for other in reversed(range(position)):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other

    result, count = [0] * len(shape), 1
    for dimension in order:
        result[dimension] = count
        count *= shape[dimension]
    return result


def span(tensor: Tensor) -> int:
    """The number of elements from the first to the last, inclusive."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride, size) for stride, size in pairs if size > 1)


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills its span, leaving broadcast dimensions aside."""
    expected = 1
    for stride, size in _steps(tensor):
        if stride not in (0, expected):
            return False
        expected *= size if stride else 1
    return True


def repeats_elements(tensor: Tensor) -> bool:
    return any(stride == 0 for stride, _ in _steps(tensor))


def may_overlap_partly(source: Tensor, out: Tensor) -> bool:
    """False if they are apart, or if each element of `out` is the same element of `source`."""
    if source.device != out.device or not out.numel():
        return False
    starts = [tensor.data_ptr() for tensor in (source, out)]
    ends = [tensor.data_ptr() + span(tensor) * tensor.element_size() for tensor in (source, out)]
    if max(starts) >= min(ends):
        return False
    steps = zip(out.shape, broadcast_strides(source, out.shape), out.stride(), strict=True)
    same_steps = all(size == 1 or mine == theirs for size, mine, theirs in steps)
    return not (same_steps and starts[0] == starts[1] and source.dtype == out.dtype)
