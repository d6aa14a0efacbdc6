"""A depthwise convolution along time, which reads only the past; for each of two layouts."""

from typing import Any

import halide_torch as ht
from halide_torch import lang
from halide_torch.lang import Array, Value

_OTHERS = "weight[D, W], bias[D], before[N, D, W]?, sequence[N, L]?:int32"


@ht.operator(f"x[N, D, L], {_OTHERS} -> out[N, D, L]")
def causal_conv1d(
    x: Array, weight: Array, bias: Array, before: Array | None, sequence: Array | None,
    dilation: int, silu: bool,
) -> Any:  # fmt: skip
    return _convolved(lambda n, d: x[n, d], weight, bias, before, sequence, dilation, silu)


@ht.operator(f"x[N, L, D], {_OTHERS} -> out[N, L, D]")
def causal_conv1d_channels_last(
    x: Array, weight: Array, bias: Array, before: Array | None, sequence: Array | None,
    dilation: int, silu: bool,
) -> Any:  # fmt: skip
    out = _convolved(lambda n, d: x[n, :, d], weight, bias, before, sequence, dilation, silu)
    return lambda n, t, d: out(n, d, t)


def _convolved(*arguments: Any) -> Any:
    row, weight, bias, before, sequence, dilation, silu = arguments
    width = weight.shape[1]

    def tap(n: Value, d: Value, t: Value, w: Value) -> Value:
        past = t - (width - 1 - w) * dilation
        value = lang.pad(row(n, d))[past]
        if before is not None:
            value = value.where(past >= 0, lang.pad(before[n, d])[width + past])
        if sequence is not None:
            value = value.where(lang.pad(sequence[n], "replicate")[past] == sequence[n, t], 0)
        return weight[d, w] * value

    def element(n: Value, d: Value, t: Value) -> Value:
        total = lang.sum(tap(n, d, t, w) for w in lang.range(width)) + bias[d]
        total = total.silu().where(silu, total)
        return total if sequence is None else total.where(sequence[n, t] >= 0, 0)

    return element
