"""A function, its eager form and plain torch agree, in values and in gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor
from torch.testing import assert_close

import halide_torch as ht
from halide_torch import lang

pytestmark = pytest.mark.compiler

CASES = {}


def case(signature, arguments, reference):
    def decorate(function):
        CASES[function.__name__] = signature, function, arguments, reference

    return decorate


def padded(image):
    modes = ("constant", "reflect", "replicate", "circular")
    wide = [F.pad(image, (2, 2, 1, 1), m, *[0.1] * (m == "constant")) for m in modes]
    return sum(each * 2**k for k, each in enumerate(wide))


@case("image[..., H, W] -> out[..., H + 2, W + 4]", lambda: [randn(2, 3, 5)], padded)
def every_padding(image):
    modes = ("constant", "reflect", "replicate", "circular")
    wide = [lang.pad(image, mode, 0.1) for mode in modes]
    return lambda y, x: sum(each[y - 1, x - 2] * 2**k for k, each in enumerate(wide))


@case(
    "q[..., N, D], k[..., N, D], v[N, D] -> out[..., N, D]",
    lambda: [randn(2, 1, 4, 3), randn(3, 4, 3), randn(4, 3)],
    lambda q, k, v: (q @ k.mT / 3**0.5 + torch.full((4, 4), -math.inf).triu(1)).softmax(-1) @ v,
)
def causal_attention(q, k, v):
    N, D = q.shape
    logit = lang.array(
        (N, N), lambda i, j: lang.sum(q[i][d] * k[j, d] for d in lang.range(D)) / D**0.5
    )
    total = lang.array(N, lambda i: lang.logsumexp(logit[i, j] for j in lang.range(i + 1)))
    return lambda i, d: lang.sum(
        (logit[i, j] - total[i]).exp() * v[j, d] for j in lang.range(i + 1)
    )


@case(
    "a[N], b[N] -> out[N]",
    lambda: [randn(6), randn(6)],
    lambda a, b: F.conv1d(F.pad(a, (5, 0))[None], b.flip(0)[None, None])[0],
)
def polynomial_product(a, b):
    return lambda i: lang.sum(a[j] * b[i - j] for j in lang.range(i + 1))


@case(
    "a[N, M] -> most[N], least[], product[M], first[]:int64, count[N]:int64, low[N]:int64",
    lambda: [tensor([[1.0, 3.0, 3.0], [0.0, -2.0, -2.0]])],
    lambda a: (a.amax(1), a.amin(), a.prod(0), a.argmax(), (a > 0).sum(1), a.argmin(1)),
)
def reductions_with_ties(a):
    N, M = a.shape
    return (
        lambda i: lang.amax(a[i, :]),
        lang.amin(a[i, j] for i in lang.range(N) for j in lang.range(M)),
        lambda j: lang.prod(a[:, j]),
        lang.argmax(a[i, j] for i in lang.range(N) for j in lang.range(M)),
        lambda i: lang.sum(a[i, j] > 0 for j in lang.range(M)),
        lambda i: lang.argmin(a[i, j] for j in lang.range(M)),
    )


@case(
    "a[N, 3] -> total[], most[], place[]:int64",
    lambda: [randn(4, 3)],
    lambda a: (a.sum(), a.amax(), a.argmax()),
)
def python_clauses(a):
    N = a.shape[0]
    return (
        lang.sum(a[i, c] for c in range(3) for i in lang.range(N)),
        lang.amax(value for i in lang.range(N) for value in a[i]),
        lang.argmax(a[i, c] for i in lang.range(N) for c in range(3)),
    )


def nearest(p, q):
    squares, places = (p[:, None] - q).square().sum(2).sort(stable=True)
    return squares[:, :3], places[:, :3]


@case(
    "p[N, C], q[M, C] -> squares[N, 3], places[N, 3]:int64",
    lambda: [randn(5, 2), randn(3, 2).repeat(2, 1)],
    nearest,
)
def nearest_with_ties(p, q):
    M, C = q.shape

    def found(i):
        squares = (lang.sum((p[i, c] - q[j, c]) ** 2 for c in lang.range(C)) for j in lang.range(M))
        return lang.topk(squares, 3, largest=False)

    return lambda i, n: found(i)[0][n], lambda i, n: found(i)[1][n]


@case(
    "ends[N]:int64, rows[Z, D] -> out[N, D]",
    lambda: [tensor([2, 2, 5]), randn(6, 2)],
    lambda ends, rows: torch.stack([part.exp().sum(0) for part in rows[:5].split([2, 0, 3])]),
)
def ranges_from_data(ends, rows):
    Z, bounds = rows.shape[0], lang.pad(ends)
    row = lambda i: lang.range(bounds[i - 1].clamp(0, Z), bounds[i].clamp(0, Z))  # noqa: E731
    return lambda i, d: lang.sum(rows[z, d].exp() for z in row(i))


@case(
    "rows[..., N, D], ids[N]:int64 -> mean[..., count, D]",
    lambda: [randn(2, 4, 3), tensor([2, 0, 2, 1]), 3],
    lambda rows, ids, count: torch.zeros(2, 3, 3).index_add(1, ids, rows) / ids.bincount()[:, None],
)
def segment_mean(rows, ids, count: int):
    N, D = rows.shape
    ids = lang.array(N, lambda n, ids=ids: ids[n].clamp(0, count - 1))
    sums = lang.scatter(
        (count, D), (((ids[n], d), rows[n, d]) for n in lang.range(N) for d in lang.range(D))
    )
    sizes = lang.scatter(count, ((ids[n], 1) for n in lang.range(N)))
    return lambda s, d: sums[s, d] / sizes[s]


@case(
    "a[W], at[N] -> out[N]",
    lambda: [randn(5), tensor([-0.5, 0.25, 3.5, 4.75, 9e20])],
    lambda a, at: (1 - (at[:, None] - torch.arange(5)).abs()).relu() @ a,
)
def interpolation(a, at):
    def element(i):
        left, source = at[i].floor(), lang.pad(a)
        return torch.lerp(source[left.long()], source[left.long() + 1], at[i] - left)

    return element


def state_space(x, decay, mix):
    state, outputs = torch.zeros(2, 3), []
    for t in reversed(range(5)):
        state = state * decay.sigmoid() + x[:, t, None]
        outputs.insert(0, state @ mix[t])
    return torch.stack(outputs, 1), state


@case(
    "x[..., T], decay[N], mix[T, N] -> y[..., T], last[..., N]",
    lambda: [randn(2, 5), randn(3), randn(5, 3)],
    state_space,
)
def scan_in_reverse(x, decay, mix):
    T, N = mix.shape

    def step(h, t):
        new = lang.array(N, lambda n: h[n] * decay[n].sigmoid() + x[t])
        return new, lang.sum(new[n] * mix[t, n] for n in lang.range(N))

    return lang.scan(step, lang.array(N, lambda n: 0), T, reverse=True)[::-1]


@case(
    "s[N, T], v[T, D] -> out[N, D]",
    lambda: [randn(3, 5), randn(5, 2)],
    lambda s, v: s.softmax(1) @ v,
)
def online_softmax(s, v):
    T, D = v.shape

    def row(i):
        def step(state, t):
            top, total, mixed = state
            new = torch.maximum(top, s[i, t])
            kept, weight = (top - new).exp(), (s[i, t] - new).exp()
            return (
                new,
                total * kept + weight,
                lang.array(D, lambda d: mixed[d] * kept + weight * v[t, d]),
            ), None

        return lang.scan(step, (-1e30, 0.0, lang.array(D, lambda d: 0.0)), T)[0]

    return lambda i, d: row(i)[2][d] / row(i)[1]


def diffused(u, steps):
    for _ in range(steps):
        u = (u.roll(1) + u.flip(0)).tanh()
    return u


@case("u[N] -> out[N]", lambda: [randn(5), 3], diffused)
def scan_that_reads_its_neighbours(u, steps: int):
    (N,) = u.shape

    def step(u, t):
        return lang.array(N, lambda i: (lang.pad(u, "circular")[i - 1] + u[N - 1 - i]).tanh()), None

    return lang.scan(step, u, steps)[0]


@case("a[H, W] -> out[H, W]", lambda: [randn(3, 4)], lambda a: a.cumsum(1).sin().cumsum(0))
def scan_in_a_scan(a):
    H, W = a.shape

    def down(above, y):
        row = lang.scan(lambda left, x: (left + a[y, x],) * 2, 0, W)[1]
        return (lang.array(W, lambda x: above[x] + row[x].sin()),) * 2

    return lang.scan(down, lang.array(W, lambda x: 0.0), H)[1]


@case(
    "a[...], b[...], mask[...]:bool -> out[...]",
    lambda: [randn(3, 1), randn(4), tensor([True, False, True, True]), 0.1],
    lambda a, b, mask, slope: torch.where(mask, F.silu(a) * b, slope * a),
)
def pointwise(a, b, mask, slope: float):
    return torch.where(mask, F.silu(a) * b, slope * a)


@case("a[...] -> root[...]", lambda: [torch.rand(2, 3) + 1], torch.sqrt)
def pointwise_iteration(a):
    return lang.scan(lambda x, t: ((x + a / x) / 2, None), a, 8)[0]


@case(
    "a[N] -> out[N]",
    lambda: [randn(7)],
    lambda a: a * (torch.arange(7.0) * 0.1 + torch.arange(7.0) / 7 + torch.where(a > 0, 0.1, 0.3)),
)
def python_floats(a):
    return lambda i: a[i] * (i * 0.1 + i / a.shape[0] + torch.where(a[i] > 0, 0.1, 0.3))


@case(
    "a[C] -> out[C]",
    lambda: [randn(6), 3],
    lambda a, G: a - a.view(G, 2).sum(1).repeat_interleave(2),
)
def groups_from_an_int(a, groups: int):
    K = a.shape[0] // groups
    totals = lang.array(groups, lambda g: lang.sum(a[g * K + k] for k in lang.range(K)))
    return lambda c: a[c] - totals[c // K]


@case(
    "a[N], ids[N]:int64 -> out[K]",
    lambda: [randn(4), tensor([1, 9, -3, 4]), 3],
    lambda a, ids, K: torch.zeros(K).index_add(0, ids % K, a * a[ids.clamp(0, 3) // K]),
)
def data_divided_by_an_int(a, ids, K: int):
    terms = lang.array(a.shape, lambda n: a[n] * a[ids[n].clamp(0, a.shape[0] - 1) // K])
    return lang.scatter(K, ((ids[n] % K, terms[n]) for n in lang.range(a.shape[0])))


@case("a[..., N] -> out[..., 3]", lambda: [randn(2, 5)], lambda a: a.topk(3).values)
def every_rank_has_a_gradient(a):
    return lang.topk(a, 3)[0]


def earlier_distances(a):
    return torch.stack([(a[:i] - a[i]).square().sqrt().sum() for i in range(len(a))])


@case("a[N] -> out[N]", lambda: [randn(4)], earlier_distances)
def a_range_that_may_be_empty(a):
    return lambda i: lang.sum((a[i] - a[j]).square().sqrt() for j in lang.range(i))


def closed_form(a):
    return torch.stack([sum(a[j] * a[j + 1 : i + 1].prod() for j in range(4)) for i in range(4)])


@case("a[N] -> out[N]", lambda: [randn(4)], closed_form)
def products_between_two_indices(a):
    def product(j, i):
        return lang.prod(a[k] for k in lang.range(j + 1, i + 1))

    return lambda i: lang.sum(a[j] * product(j, i) for j in lang.range(a.shape[0]))


@case(
    "table[V], small[V], u[N]:uint8 -> out[N], hashes[N]:int32",
    lambda: [randn(200), randn(200), tensor([0, 44, 255, 7], dtype=torch.uint8)],
    lambda table, small, u: (
        table[u.long().clamp(0, 199)] + small[u.long() % 200] + 1,
        (torch.arange(4).int() * 1103515245 + 12345) % 1000,
    ),
)
def narrow_integers(table, small, u):
    def element(i):
        total = table[u[i].clamp(0, table.shape[0] - 1)]
        total += small[u[i] % small.shape[0]]
        return total + 1

    return element, lambda i: (i.int() * 1103515245 + 12345) % 1000


@case(
    "a[N], weight[] -> out[]",
    lambda: [randn(40), tensor(2.0)],
    lambda a, weight: torch.where(weight > 0, a.exp().sum(), a.amax()) * weight,
)
def one_number_chooses_between_stages(a, weight):
    """Halide would read that number on the host, to skip a stage."""
    total = lang.sum(a[i].exp() for i in lang.range(a.shape[0]))
    return torch.where(weight > 0, total, lang.amax(a)) * weight


@case("a[N], b[M] -> out[]", lambda: [randn(5), randn(3)], lambda a, b: a[:3] @ b)
def the_shorter_size(a, b):
    return lang.sum(a[i] * b[i] for i in lang.range(torch.sym_min(a.shape[0], b.shape[0])))


def results(function, arguments):
    """The outputs, and the gradients of a weighted sum of them."""
    leaves = [a.requires_grad_() for a in arguments if torch.is_tensor(a) and a.is_floating_point()]
    outputs = function(*arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weighted = (
        o.flatten() * torch.arange(1, o.numel() + 1).to(o) for o in outputs if o.requires_grad
    )
    return [
        t.cpu() for t in (*outputs, *torch.autograd.grad(sum(w.sum() for w in weighted), leaves))
    ]


@pytest.mark.parametrize("name", CASES)
def test_against_torch(name, device):
    signature, function, make, reference = CASES[name]
    op = ht.operator(signature)(function)
    torch.set_default_dtype(torch.float64)
    try:
        arguments = make()
        expected = results(reference, arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(results(op.eager, arguments), expected, rtol=1e-12, atol=1e-12)
    moved = [a.detach().to(device) if torch.is_tensor(a) else a for a in arguments]
    assert_close(results(op, moved), expected, rtol=1e-12, atol=1e-12)


def test_nan_is_the_best_term_as_in_torch(device):
    @ht.operator("a[N] -> high[]:int64, low[]:int64, top[3]:int64, bottom[3]:int64, total[]")
    def order(a):
        places = (lang.topk(a, 3, largest)[1] for largest in (True, False))
        return lang.argmax(a), lang.argmin(a), *places, lang.logsumexp(a)

    nan, inf = math.nan, math.inf
    rows = (
        [1, nan, -inf, nan],
        [-inf] * 4,
        [inf, 0, inf, 1],
        [0, -0.0, 0, -0.0],
        [nan, -nan, inf, nan],
    )
    for values in rows:
        a = tensor(values)
        places = [a.sort(descending=d, stable=True)[1][:3] for d in (True, False)]
        expected = a.argmax(), a.argmin(), *places, a.logsumexp(0)
        assert_close(order(a.to(device)), expected, equal_nan=True, check_device=False)
        assert_close(order.eager(a), expected, equal_nan=True)


def test_a_divisor_that_is_known_to_be_zero(device):
    @ht.operator("a[N, 3], b[M] -> by_zero[N], by_index[N], mean[]")
    def quotients(a, b):
        def by_index(n):
            return lang.sum(a[n, k] / k for k in lang.range(3))

        return lambda n: a[n, 0] / 0.0, by_index, lang.sum(b) / b.shape[0]

    a, b = randn(50, 3, device=device), randn(0, device=device)
    expected = a[:, 0] / 0, (a / torch.arange(3, device=device)).sum(1), b.mean()
    assert_close(quotients(a, b), expected, equal_nan=True)


def test_loops_of_no_steps():
    @ht.operator("a[..., T], start[...] -> total[...], last[...], running[..., T]")
    def totals(a, start):
        return lang.sum(a), *lang.scan(lambda h, t: (h + a[t],) * 2, start, a.shape[0])

    for batch, length in ((2, 0), (0, 3)):
        a, start = randn(batch, length), randn(batch)
        assert_close(totals(a, start), (a.sum(1), start, a))
        assert_close(totals.eager(a, start), (a.sum(1), start, a))


def test_indices_are_exact_past_32_bits():
    @ht.operator("a[N] -> out[M], squares[M]:int64")
    def resample(a, M: int):
        return lambda i: a[i * a.shape[0] // M], lambda i: i * i * 1000

    a, i = randn(441_000), torch.arange(160_000)
    assert_close(resample(a, 160_000), (a[i * 441_000 // 160_000], i * i * 1000))
