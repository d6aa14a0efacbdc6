"""The table of torch's functions that a value takes, and those that are made of others."""

import math
from collections.abc import Callable
from typing import Any

from ...ir.expr import apply, is_float
from .primitives import PRIMITIVES, absolute, clamp, where
from .values import Value, as_kind, as_value, computed, tracer

_ALIASES = {"clip": "clamp", "absolute": "abs", "negative": "neg", "subtract": "sub"}
_ALIASES |= {"multiply": "mul", "divide": "div", "expit": "sigmoid", "log_sigmoid": "logsigmoid"}
_ALIASES |= {"sym_min": "minimum", "sym_max": "maximum", "arctan2": "atan2", "sgn": "sign"}
_ALIASES |= {"less": "lt", "greater": "gt", "less_equal": "le", "greater_equal": "ge"}
_ALIASES |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}


def looked_up(name: str) -> Callable[..., Any]:
    if function := FUNCTIONS.get(_ALIASES.get(name, name)):
        return function
    if name == "__getitem__":
        cure = "A tensor from outside must be a parameter, and named in the signature."
    elif name.endswith("_") and name[:-1] in FUNCTIONS:
        cure = f"Values never change; use {name[:-1]}."
    else:
        cure = (
            "A function computes one element at a time, with the pointwise functions that "
            "docs/functions.md lists. For a reduction, write lang.sum(a[i] for i in lang.range(N))."
        )
    raise TypeError(f"torch's {name} cannot take a value of an operator. {cure}")


def _real(input: Any) -> Any:
    value = as_value(input)
    return value if is_float(value.kind) else as_kind(value, tracer().dtype, value.weak)


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """A value is never changed, so `inplace` must be off."""

    def checked(input: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if inplace:
            raise TypeError("values never change; leave out inplace=True")
        return function(_real(input), *args, **kwargs)

    return checked


def logaddexp(input: Any, other: Any) -> Any:
    a, b = _real(input), _real(other)
    smooth = where(a > b, a + (b - a).exp().log1p(), b + (a - b).exp().log1p())
    return where((a == b) & a.isinf(), a, smooth)


def hypot(input: Any, other: Any) -> Any:
    a, b = _real(input), _real(other)
    scale = absolute(a).maximum(absolute(b)).detach()  # So that no square overflows.
    length = scale * ((a / scale).square() + (b / scale).square()).sqrt()
    return where(a.isinf() | b.isinf(), math.inf, where(scale == 0, 0, length))


def lerp(input: Any, end: Any, weight: Any) -> Value:
    gap, near = as_value(end) - input, absolute(weight) < 0.5
    return as_value(where(near, input, end) + where(near, weight, as_value(weight) - 1) * gap)


def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    most = (2 - 2.0**-23) * 2.0**127 if x.kind == "float32" else (2 - 2.0**-52) * 2.0**1023
    x = where(x == math.inf, most if posinf is None else posinf, x)
    x = where(x == -math.inf, -most if neginf is None else neginf, x)
    return where(x.isnan(), nan or 0.0, x)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    cubic = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return 0.5 * x * (1 + (cubic.tanh() if approximate == "tanh" else (x * 0.5**0.5).erf()))


def softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Value:
    """Unlike clamp, it passes no gradient at its ends."""
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def relu(input: Any, inplace: bool = False) -> Any:
    if not (is_float(as_value(input).kind) or inplace):
        return clamp(input, 0)
    return _on_floats(lambda x: computed(lambda a: apply("relu", a), x))(input, inplace=inplace)


def _of_two_values(name: str) -> Callable[..., Any]:
    def function(input: Any, other: Any = None, dim: Any = None) -> Any:
        if other is None or isinstance(other, int):  # To torch, that is a dimension.
            raise TypeError(f"torch.{name} needs two values. Use clamp, or lang.a{name} to reduce.")
        return PRIMITIVES[f"{name}imum"](input, other)

    return function


_COMPOSITES: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / x.sqrt(),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "frac": lambda x: x - x.trunc(),
    "logit": lambda x: (x / (1 - x)).log(),
    "xlogy": lambda x, y: where((x == 0) & ((y <= 0) | (y == math.inf)), 0, x * _real(y).log()),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * softplus(x).tanh(),
    "logsigmoid": lambda x: -logaddexp(-x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: where(x > 0, x, alpha * x.expm1()),
    "relu6": lambda x: hardtanh(x, 0.0, 6.0),
    "hardsigmoid": lambda x: hardtanh(x + 3, 0.0, 6.0) / 6,
    "hardswish": lambda x: x * hardtanh(x + 3, 0.0, 6.0) / 6,
    **{f.__name__: f for f in (gelu, softplus, hardtanh, nan_to_num)},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **PRIMITIVES,
    **{name: _on_floats(function) for name, function in _COMPOSITES.items()},
    **{name: _of_two_values(name) for name in ("max", "min")},
    **{f.__name__: f for f in (logaddexp, hypot, lerp, relu)},
}
