"""Steps that random programs are made of, each written twice: for Halide, and for torch.

A step maps two [H, W] arrays to a third, and works along one axis, which it sees as the last.
`k` is an array of integers of either sign, and `p` a small number that varies the step.
"""

import math

import pytest
import torch

import halide_torch as ht

hl = pytest.importorskip("halide")
x, y = hl.vars("x y")
STEPS = {}


class Context:
    """What a step's Halide half works with."""

    def __init__(self, f, g, k, width, height, p, type_):
        self.f, self.g, self.k, self.w, self.h, self.p, self.type = f, g, k, width, height, p, type_
        self.r = hl.RDom([(0, width)])

    def number(self, value):
        return ht.math.constant(value, self.type)

    def func(self, value):
        func = hl.Func()
        func[x, y] = value
        return func

    def edge(self, index):
        return hl.clamp(index, 0, self.w - 1)


def step(reference):
    """The decorated function returns an expression in x and y."""

    def register(formula):
        STEPS[formula.__name__] = formula, reference
        return formula

    return register


def columns(f):
    return torch.arange(f.shape[1])


def at(f, index):
    return f[:, index.clamp(0, f.shape[1] - 1)]


def loop(start, steps, body):
    """`body` changes a list of columns."""
    state = list(start.unbind(1))
    for index in steps:
        body(state, index)
    return torch.stack(state, 1)


def assign(state, index, value):
    state[index] = value


# Scalar functions, with arguments moved into their domains.

UNARY = {
    **{name: (getattr(hl, name), getattr(torch, name)) for name in ("sin", "cos", "atan", "tanh")},
    **{name: (getattr(hl, name), getattr(torch, name)) for name in ("asinh", "abs", "floor")},
    **{name: (getattr(ht.math, name), getattr(torch, name)) for name in ("relu", "sigmoid")},
    **{
        name: (
            lambda v, name=name: getattr(hl, name)(hl.sin(v) * 0.75),
            lambda v, name=name: getattr(torch, name)(v.sin() * 0.75),
        )
        for name in ("asin", "acos", "atanh", "tan", "exp", "sinh", "cosh")
    },
    **{
        name: (
            lambda v, name=name: getattr(hl, name)(v * v + 1.5),
            lambda v, name=name: getattr(torch, name)(v * v + 1.5),
        )
        for name in ("log", "sqrt", "acosh")
    },
}
BINARY = {
    "product": (lambda a, b: a * b - a,) * 2,
    "quotient": (lambda a, b: a / (b * b + 1),) * 2,
    "power": (lambda a, b: hl.pow(a * a + 0.5, hl.sin(b)), lambda a, b: (a * a + 0.5) ** b.sin()),
    "angle": (lambda a, b: hl.atan2(a, b * b + 1), lambda a, b: torch.atan2(a, b * b + 1)),
    "remainder": (lambda a, b: (a + 0.125) % (b * b + 1),) * 2,
    "larger": (ht.math.maximum, torch.maximum),
    "smaller": (lambda a, b: hl.min(a, b), torch.minimum),
    "clamped": (
        lambda a, b: hl.clamp(a, -0.5, b * b + 1),
        lambda a, b: a.clamp(-0.5).minimum(b * b + 1),
    ),
    "blend": (lambda a, b: hl.lerp(a, b, hl.sin(a)), lambda a, b: torch.lerp(a, b, a.sin())),
    "branch": (
        lambda a, b: hl.select(a > 0.25, hl.sqrt(a), b),
        lambda a, b: torch.where(a > 0.25, a.clamp(0.25).sqrt(), b),
    ),
}
for name, (ours, theirs) in UNARY.items():
    STEPS[name] = lambda c, ours=ours: ours(c.f[x, y]), lambda f, g, k, p, op=theirs: op(f)
for name, (ours, theirs) in BINARY.items():
    STEPS[name] = (
        lambda c, ours=ours: ours(c.f[x, y], c.g[x, y]),
        lambda f, g, k, p, op=theirs: op(f, g),
    )
SCALAR_STEPS = list(STEPS)


@step(lambda f, g, k, p: torch.stack([f, g, f * g]).gather(0, (k % 3)[None])[0])
def mux(c):
    return hl.mux(c.k[x, y] % 3, [c.f[x, y], c.g[x, y], c.f[x, y] * c.g[x, y]])


# Indices.


def reflected(index, width, repeats_the_edge):
    period = max(2 * width - 2 * (not repeats_the_edge), 1)
    return torch.minimum(index % period, period - repeats_the_edge - index % period)


BOUNDARIES = {
    "repeat_edge": at,
    "repeat_image": lambda f, i: f[:, i % f.shape[1]],
    "mirror_image": lambda f, i: f[:, reflected(i, f.shape[1], True)],
    "mirror_interior": lambda f, i: at(f, reflected(i, f.shape[1], False)),
    "constant_exterior": lambda f, i: torch.where((i >= 0) & (i < f.shape[1]), at(f, i), 0.5),
}


def bounded(c, name):
    exterior = [c.number(0.5)] * (name == "constant_exterior")
    bounds = [hl.Range(0, c.w), hl.Range(0, c.h)]
    return getattr(hl.BoundaryConditions, name)(c.f, *exterior, bounds)


for name, read in BOUNDARIES.items():

    def spelled_out(c, name=name):
        source = bounded(c, name)
        return source[x - c.p, y] * source[x + 1, y] + source[x + 2, y]

    def dilated(c, name=name):
        r = hl.RDom([(-1, 3)]).x
        return hl.sum(bounded(c, name)[x + c.p * r, y] * c.g[c.edge(r + 1), y]) / 2

    def strided(c, name=name):
        r = hl.RDom([(0, 3)]).x
        return hl.sum(bounded(c, name)[c.p * x + r - 1, y] * (r + 1)) / 4

    STEPS[f"spelled_out_{name}"] = (
        spelled_out,
        lambda f, g, k, p, read=read: (
            read(f, columns(f) - p) * read(f, columns(f) + 1) + read(f, columns(f) + 2)
        ),
    )
    STEPS[f"dilated_{name}"] = (
        dilated,
        lambda f, g, k, p, read=read: (
            sum(read(f, columns(f) + p * r) * at(g, torch.tensor([r + 1])) for r in (-1, 0, 1)) / 2
        ),
    )
    STEPS[f"strided_{name}"] = (
        strided,
        lambda f, g, k, p, read=read: (
            sum(read(f, p * columns(f) + r - 1) * (r + 1) for r in range(3)) / 4
        ),
    )


@step(lambda f, g, k, p: f[:, columns(f) // (p + 1)] * g[:, columns(f) % (p + 1)])
def divided(c):
    return c.f[x // (c.p + 1), y] * c.g[c.edge(x % (c.p + 1)), y]


@step(lambda f, g, k, p: f.roll(-p, 1) + g.flip(1))
def rolled(c):
    return c.f[(x + c.p) % c.w, y] + c.g[c.w - 1 - x, y]


@step(lambda f, g, k, p: f[columns(f).clamp(max=len(f) - 1), columns(f)] * g)
def diagonal(c):
    return c.f[x, hl.min(x, c.h - 1)] * c.g[x, y]


@step(lambda f, g, k, p: f.t().reshape(f.shape))
def reshaped(c):
    return c.f[c.edge((x + y * c.w) // c.h), (x + y * c.w) % c.h]


@step(lambda f, g, k, p: f.gather(1, k.clamp(0, f.shape[1] - 1)))
def gathered(c):
    return c.f[c.edge(c.k[x, y]), y]


@step(
    lambda f, g, k, p: f.gather(
        1, (columns(f) + (g * 2 + 0.375).floor().long()).clamp(0, f.shape[1] - 1)
    )
)
def warped(c):
    return bounded(c, "repeat_edge")[x + hl.i32(hl.floor(c.g[x, y] * 2 + 0.375)), y]


# Reductions.


@step(lambda f, g, k, p: g - (f * g).mean(1, True))
def centred(c):
    return c.g[x, y] - hl.sum(c.f[c.r.x, y] * c.g[c.r.x, y]) / c.w


@step(lambda f, g, k, p: (f[:, :, None] - g[:, None]).cos().mean(2))
def pairwise(c):
    return hl.sum(hl.cos(c.f[x, y] - c.g[c.r.x, y])) / c.w


@step(lambda f, g, k, p: g * f.mean())
def overall(c):
    r = hl.RDom([(0, c.w), (0, c.h)])
    return c.g[x, y] * hl.sum(c.f[r.x, r.y]) / (c.w * c.h)


@step(lambda f, g, k, p: f.cumsum(1) / 2)
def triangular(c):
    c.r.where(c.r.x <= x)
    total = c.func(c.number(0))
    total[x, y] += c.f[c.r.x, y]
    return total[x, y] / 2


@step(lambda f, g, k, p: (f[:, None] * (columns(f) < k[:, :, None])).sum(2) / 2)
def ragged(c):
    c.r.where(c.r.x < c.k[x, y])
    total = c.func(c.number(0))
    total[x, y] += c.f[c.r.x, y]
    return total[x, y] / 2


@step(lambda f, g, k, p: f.amax(1, True) * g - g.amin(1, True))
def extremes(c):
    largest = ht.math.amax if c.p % 2 else hl.maximum
    return largest(c.f[c.r.x, y]) * c.g[x, y] - hl.minimum(c.g[c.r.x, y])


@step(lambda f, g, k, p: g.gather(1, f.argmin(1, True)) + f.min(1, True).values * g)
def argmin(c):
    index, least = hl.argmin(c.f[c.r.x, y])
    return c.g[c.edge(index), y] + least * c.g[x, y]


@step(lambda f, g, k, p: g + (f.sin() * (k != 1)).prod(1, True))
def product_through_zeros(c):
    return c.g[x, y] + hl.product(hl.sin(c.f[c.r.x, y]) * hl.cast(c.type, c.k[c.r.x, y] != 1))


@step(
    lambda f, g, k, p: (
        sum(f[:, [-1 - r]] * math.prod([g.sin()] * r) for r in range(f.shape[1])) + 0 * g
    )
)
def horner(c):
    total = c.func(c.number(0))
    total[x, y] = total[x, y] * hl.sin(c.g[x, y]) + c.f[c.r.x, y]
    return total[x, y]


@step(lambda f, g, k, p: f.softmax(1))
def online_softmax(c):
    state, value = hl.Func(), c.f[c.r.x, y]
    state[y] = (c.number(-30), c.number(0))
    peak = ht.math.maximum(state[y][0], value)
    state[y] = (peak, state[y][1] * hl.exp(state[y][0] - peak) + hl.exp(value - peak))
    return hl.exp(c.f[x, y] - state[y][0]) / state[y][1]


# Scans.


@step(
    lambda f, g, k, p: loop(
        f, range(p, f.shape[1]), lambda s, i: assign(s, i, s[i] + g[:, i].sin() * s[i - p])
    )
)
def linear_scan(c):
    h, r = c.func(c.f[x, y]), hl.RDom([(c.p, c.w - c.p)]).x
    h[r, y] += hl.sin(c.g[r, y]) * h[r - c.p, y]
    return h[x, y]


@step(
    lambda f, g, k, p: loop(
        f,
        reversed(range(f.shape[1] - 1)),
        lambda s, i: assign(s, i, (s[i + 1] * s[i] + g[:, i]).tanh()),
    )
)
def reverse_scan(c):
    h, i = c.func(c.f[x, y]), c.w - 2 - hl.RDom([(0, c.w - 1)]).x
    h[i, y] = hl.tanh(h[i + 1, y] * h[i, y] + c.g[i, y])
    return h[x, y]


def there_and_back_reference(f, g, k, p):
    width = f.shape[1]
    f = torch.cat([g[:, :1], f[:, 1:]], 1)
    f = loop(f, range(1, width), lambda s, i: assign(s, i, (s[i] + s[i - 1]) / 2))
    return loop(
        f, reversed(range(width - 1)), lambda s, i: assign(s, i, s[i].maximum(s[i + 1] - 0.25))
    )


@step(there_and_back_reference)
def there_and_back(c):
    h, r = c.func(c.f[x, y]), hl.RDom([(1, c.w - 1)]).x
    h[0, y] = c.g[0, y]
    h[r, y] = (h[r, y] + h[r - 1, y]) / 2
    h[c.w - 1 - r, y] = hl.max(h[c.w - 1 - r, y], h[c.w - r, y] - 0.25)
    return h[x, y]


def scan_in_two_dimensions_reference(f, g, k, p):
    h = [list(row) for row in f]
    for j in range(1, f.shape[0]):
        for i in range(1, f.shape[1] - 1):
            h[j][i] = (h[j][i - 1] * h[j - 1][i + 1] + h[j][i + 1] * g[j, i]).sin()
    return torch.stack([torch.stack(row) for row in h])


@step(scan_in_two_dimensions_reference)
def scan_in_two_dimensions(c):
    h, r = c.func(c.f[x, y]), hl.RDom([(1, c.w - 2), (1, c.h - 1)])
    h[r.x, r.y] = hl.sin(h[r.x - 1, r.y] * h[r.x + 1, r.y - 1] + h[r.x + 1, r.y] * c.g[r.x, r.y])
    return h[x, y]


@step(lambda f, g, k, p: torch.complex(f.sin(), g.cos()).cumprod(1).imag)
def complex_product(c):
    z, r = hl.Func(), hl.RDom([(1, c.w - 1)]).x
    z[x, y] = (hl.sin(c.f[x, y]), hl.cos(c.g[x, y]))
    (a, b), (u, v) = ((z[i, y][0], z[i, y][1]) for i in (r, r - 1))
    z[r, y] = (a * u - b * v, a * v + b * u)
    return z[x, y][1]


@step(
    lambda f, g, k, p: loop(
        f,
        range(1, f.shape[1]),
        lambda s, i: assign(s, i, torch.where(k[:, i] > 0, s[i - 1] * g[:, i].cos(), s[i])),
    )
)
def segmented_scan(c):
    h, r = c.func(c.f[x, y]), hl.RDom([(1, c.w - 1)])
    r.where(c.k[r.x, y] > 0)
    h[r.x, y] = h[r.x - 1, y] * hl.cos(c.g[r.x, y])
    return h[x, y]


@step(
    lambda f, g, k, p: loop(
        f,
        range(f.shape[1]),
        lambda s, i: assign(s, i, (s[i // 2] * s[max(i - 1, 0)] + g[:, i]).sin()),
    )
)
def irregular_scan(c):
    h, r = c.func(c.f[x, y]), c.r.x
    h[r, y] = hl.sin(h[r // 2, y] * h[hl.max(r - 1, 0), y] + c.g[r, y])
    return h[x, y]


# Scatters.


def scattered(f, g, k, combine):
    def body(state, i):
        target = k[:, i].clamp(0, f.shape[1] - 1)
        state[:] = [torch.where(target == j, combine(s, g[:, i]), s) for j, s in enumerate(state)]

    return loop(f, range(f.shape[1]), body)


def scatter(c, combine):
    h, target = c.func(c.f[x, y]), c.edge(c.k[c.r.x, y])
    h[target, y] = combine(h[target, y], c.g[c.r.x, y])
    return h[x, y]


for name, combine in {
    "add": lambda old, new: old + new * new,
    "assign": lambda old, new: new,
    "blend": lambda old, new: (old * new) / (1 + new * new) + new,
}.items():
    STEPS[f"scatter_{name}"] = (
        lambda c, combine=combine: scatter(c, combine),
        lambda f, g, k, p, combine=combine: scattered(f, g, k, combine),
    )


@step(lambda f, g, k, p: f.scatter_reduce(1, k.clamp(0, f.shape[1] - 1), g, "amax"))
def scatter_maximum(c):
    return scatter(c, hl.max)
