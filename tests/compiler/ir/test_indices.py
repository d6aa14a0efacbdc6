"""The simplifier and the index analysis, against plain evaluation."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from halide_torch._compiler.ir.expr import apply, const, load, size, var
from halide_torch._compiler.ir.intervals import UNBOUNDED, Analysis, first
from halide_torch._compiler.ir.printer import expression_text
from halide_torch._compiler.ir.simplify import simplify

X, R, N = var("x"), var("r"), size("N")
RANGES = {X: first(N), R: first(3)}
OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq")},
    "div": lambda a, b: (a - a % abs(b)) // b if b else 0,
    "mod": lambda a, b: a % abs(b) if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "clamp": lambda value, low, high: max(min(value, high), low),
}

indices = st.recursive(
    st.sampled_from([X, R, N]) | st.integers(-4, 4).map(const),
    lambda inner: (
        st.builds(
            apply, st.sampled_from(["add", "sub", "mul", "div", "mod", "min", "max"]), inner, inner
        )
        | st.builds(apply, st.just("clamp"), inner, inner, inner)
    ),
    max_leaves=7,
)


def value(e, point):
    if not e.args:
        return e.detail if e.op == "const" else point[e]
    return OPERATIONS[e.op](*(value(arg, point) for arg in e.args))


def points():
    for n, r in itertools.product([1, 2, 3, 9], range(3)):
        yield from ({X: x, R: r, N: n} for x in range(n))


@settings(max_examples=500)
@given(indices, indices)
def test_simplifying_changes_no_value(a, b):
    for e in (a, a < b, a.equals(b)):
        assert all(value(simplify(e), point) == value(e, point) for point in points())


@settings(max_examples=500)
@given(indices)
def test_an_index_stays_in_its_span(index):
    low, high = Analysis(RANGES, 1).span(simplify(index))
    for point in points():
        assert low is UNBOUNDED or value(low, point) <= value(index, point)
        assert high is UNBOUNDED or value(index, point) <= value(high, point)


@settings(max_examples=500)
@given(indices, indices)
def test_what_is_proved_is_true(a, b):
    proved = Analysis(RANGES, 1).proves(a <= b)
    assert not proved or all(value(a, point) <= value(b, point) for point in points())


def test_two_spellings_of_an_index_are_one_object():
    assert simplify(2 * (X + 1) - R) is simplify(X - R + 2 + X)
    assert simplify(X // 2 // 2) is simplify(X // 4)


def test_a_pooled_read_is_proved_in_bounds():
    assert Analysis({X: first(N // 2), R: first(2)}).proves(2 * X + R < N)


def test_shared_expressions_print_once():
    e = load("a", [X], "float32")
    for _ in range(60):
        e = apply("sin", e * e)
    assert len(expression_text(simplify(e))) < 3000
