"""What a traced function computes with: an expression that has a torch dtype."""

import functools
import numbers
import typing
from collections.abc import Callable
from typing import Any, NoReturn

from ....lang._arrays import Array
from ....lang._evaluator import current
from ...ir.expr import FALSE, INDEX, Expr, bits, cast, const, is_float, limits
from ...ir.magnitudes import is_exact
from ...ir.simplify import simplify

if typing.TYPE_CHECKING:
    from .tracer import Tracer


_NARROW = ("uint8", "int8", "int16")


def _calling(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: call(name, *(operands[::-1] if reflected else operands))


class Value:
    """A `weak` one stands for a Python number, which yields to a tensor's dtype as in torch.

    An int64 that is made of indices and sizes has an expression of the type INDEX.
    """

    __slots__ = ("expr", "kind", "weak")
    __array_ufunc__ = None  # So that NumPy's numbers leave the arithmetic to us.

    def __init__(self, expr: Expr, kind: str | None = None, weak: bool = False) -> None:
        self.expr, self.kind, self.weak = simplify(expr), kind or expr.type, weak

    @property
    def dtype(self) -> Any:
        import torch  # Here alone, since a build may have none.

        return getattr(torch, self.kind)

    __add__, __radd__ = _calling("add"), _calling("add", True)
    __sub__, __rsub__ = _calling("sub"), _calling("sub", True)
    __mul__, __rmul__ = _calling("mul"), _calling("mul", True)
    __truediv__, __rtruediv__ = _calling("div"), _calling("div", True)
    __floordiv__, __rfloordiv__ = _calling("floor_divide"), _calling("floor_divide", True)
    __mod__, __rmod__ = _calling("remainder"), _calling("remainder", True)
    __pow__, __rpow__ = _calling("pow"), _calling("pow", True)
    __and__ = __rand__ = _calling("bitwise_and")
    __or__ = __ror__ = _calling("bitwise_or")
    __xor__ = __rxor__ = _calling("bitwise_xor")
    __lshift__, __rlshift__ = _calling("bitwise_left_shift"), _calling("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _calling("bitwise_right_shift"), _calling("bitwise_right_shift", True)
    __lt__, __le__, __gt__, __ge__ = map(_calling, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_calling, ("eq", "ne"))
    __neg__, __pos__, __abs__, __invert__ = map(_calling, ("neg", "positive", "abs", "bitwise_not"))

    def where(self, condition: Any, other: Any) -> Any:
        return call("where", condition, self, other)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(call, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call(function.__name__.removeprefix("special_"), *args, **(kwargs or {}))

    def __getitem__(self, key: Any) -> "Value":
        if not (key is ... or (isinstance(key, tuple) and not key)):
            raise IndexError("this is one value, and takes no index. lang.array makes an array.")
        return self

    def __bool__(self) -> bool:
        if self.expr.op == "const":
            return bool(self.expr.detail)
        if self.weak:
            raise TypeError(
                "`if`, `and`, `or`, min and max cannot test a size or a scalar argument, which "
                "changes from call to call. Make the parameter keyword-only, or use torch.where, "
                "torch.sym_min or torch.sym_max."
            )
        raise TypeError(
            "`if`, `and`, `or`, `not`, min and max cannot test a value, which differs from element "
            "to element. Use torch.where(condition, a, b), &, |, ~, torch.minimum or torch.maximum."
        )

    def __index__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "Python needs a plain number here, and this one is not known until the call. Use "
            "lang.range for a loop, an array in place of a list, and v.float(), v.long() or "
            "v ** 0.5 in place of float, int or math; or make the parameter keyword-only."
        )

    __float__ = __int__ = __round__ = __index__

    def __repr__(self) -> str:
        return f"<traced {self.kind}; op.eager shows its values>"


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    from .pointwise import looked_up  # It builds on this module.

    try:
        return looked_up(name)(*args, **kwargs)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise TypeError(f"an operator's {name} does not take {str(error).split()[-1]}") from None


def tracer() -> "Tracer":
    return typing.cast("Tracer", current())


def as_value(given: Any) -> Value:
    if isinstance(given, Value):
        return given
    if isinstance(given, Array):
        given._not_a_value()
    if isinstance(given, bool):
        return Value(const(given, "bool"), weak=True)
    if isinstance(given, numbers.Integral):
        return Value(
            const(int(given), INDEX if abs(int(given)) < 2**31 else "int64"), "int64", True
        )
    if isinstance(given, numbers.Real):
        return Value(const(float(given), "float64"), tracer().dtype, weak=True)
    if not hasattr(given, "requires_grad"):
        raise TypeError(f"expected a value or a number, got {type(given).__name__}")
    if given.dim() or given.requires_grad:
        raise TypeError(
            "a function cannot read a tensor from outside. Make it a parameter, and name it in the "
            "signature."
        )
    return as_kind(as_value(given.item()), kind_of(given.dtype))


def kind_of(dtype: Any) -> str:
    kind = str(dtype).removeprefix("torch.")
    if kind in ("float16", "bfloat16"):
        raise TypeError(
            "half types are computed in float32; declare such an output as out[N]:float16"
        )
    if kind not in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"):
        raise TypeError(f"expected a real dtype, got {dtype!r}")
    return kind


def as_kind(value: Value, kind: str, weak: bool = False) -> Value:
    expr = value.expr
    if kind == "bool" and expr.type != "bool":
        return Value(~expr.equals(0), weak=weak)
    if kind == "int32" and value.kind == "int64" and not value.weak:
        return Value(_wrapped(cast(INDEX, expr)), kind, weak)
    stays_an_index = kind == "int64" and expr.type == INDEX and is_exact(expr)
    return Value(expr if stays_an_index else cast(kind, expr), kind, weak)


def _wrapped(e: Expr) -> Expr:
    """An index has no limit, and an int32 does."""
    if e.type != INDEX or not is_exact(e) or e.op not in ("add", "sub", "mul", "cast", "const"):
        return e
    return cast(INDEX, cast("uint32", e))


def _check_fits(number: Value, kind: str) -> None:
    low, high = -(2 ** (bits(kind) - 1)), limits(kind)[1]
    fits = simplify((number.expr >= low) & (number.expr <= high))
    problem = f"does not fit the {kind} that it meets. Call .long() on that first."
    if fits is FALSE:
        raise OverflowError(f"the number {number.expr.detail} {problem}")
    if kind != "int32" or number.expr.op not in ("size", "scalar"):
        tracer().scope.require(fits, "the number", number.expr, problem)


def strong(given: Any) -> Value:
    value = as_value(given)
    return as_kind(value, value.kind)


def _category(kind: str) -> int:
    return 2 if is_float(kind) else kind != "bool"


def _wider(a: str, b: str) -> str:
    if _category(a) != _category(b) or a == b:
        return max(a, b, key=_category)
    if a.startswith("uint") == b.startswith("uint"):
        return max(a, b, key=bits)
    signed, unsigned = sorted((a, b))
    return f"int{min(max(bits(signed), 2 * bits(unsigned)), 64)}"


def common_kind(*values: Value) -> str:
    highest = max(_category(value.kind) for value in values)
    top = [value for value in values if _category(value.kind) == highest]
    return functools.reduce(_wider, [v.kind for v in top if not v.weak] or [top[0].kind])


def computed(
    function: Callable[..., Expr], *operands: Any, floating: bool = False, shrinks: bool = False
) -> Value:
    """`function` gets the operands in the type that torch promotes them to.

    One that `shrinks` its operand gets a narrow integer as an index, so that the bounds are kept.
    """
    values = list(map(as_value, operands))
    kind, weak = common_kind(*values), all(value.weak for value in values)
    kind = tracer().dtype if floating and not is_float(kind) else kind
    type_ = INDEX if shrinks and kind in _NARROW and all(v.weak for v in values[1:]) else kind
    for value in values if type_ in (*_NARROW, "int32") else ():
        if value.weak and value.kind == "int64":
            _check_fits(value, type_)
    exprs = [as_kind(value, type_).expr for value in values]
    if any(expr.type == type_ for expr in exprs):
        exprs = [cast(type_, expr) for expr in exprs]
    result = function(*exprs)
    result = _wrapped(result) if kind == "int32" else result
    return Value(result, "bool" if result.type == "bool" else kind, weak)
