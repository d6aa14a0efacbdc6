"""Steps that reduce their state, and histories that are too large to keep."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import halide_torch as ht
from benchmarks.recurrences import delta_rule, farthest_points, sparse_product
from halide_torch import lang

from .comparing import agrees_with_eager, doubles, passes

pytestmark = pytest.mark.compiler


@ht.operator("drive[..., T, H], W[H, H] -> h[..., T, H]")
def rnn(drive, W):
    T, H = drive.shape

    def step(h, t):
        mixed = lang.array(H, lambda i: lang.sum(W[i, j] * h[j] for j in lang.range(H)))
        return (lang.array(H, lambda i: (drive[t, i] + mixed[i]).tanh()),) * 2

    return lang.scan(step, drive[0], T, reverse=True)[1]


@ht.operator("u[D, T], A[D, S], B[S, T] -> y[D, T], last[D, S]")
def state_space(u, A, B):
    (D, T), S = u.shape, A.shape[1]

    def step(h, t):
        h = lang.array((D, S), lambda d, s: (u[d, t] * A[d, s]).exp() * h[d, s] + B[s, t] * u[d, t])
        return h, lang.array(D, lambda d: lang.sum(h[d, s] * B[s, t] for s in lang.range(S)))

    last, y = lang.scan(step, A, T)
    return lambda d, t: y[t, d], last


@ht.operator("a[..., T], b[..., T], keep[..., T]:bool -> h[..., T]")
def packed_recurrence(a, b, keep):
    def step(h, t):
        return (torch.where(keep[t], a[t] * h + b[t], b[t]),) * 2

    return lang.scan(step, 0.0, a.shape[0])[1]


def delta_arguments(length, width):
    q, k, v, gate, rate = doubles(*[(2, length, width)] * 3, *[(2, length)] * 2)
    return [q, k / width, v, -gate.abs(), rate.sigmoid()]


def test_a_step_multiplies_its_state_by_a_matrix(device):
    agrees_with_eager(rnn, doubles((3, 5, 4), (4, 4)), device)


def test_a_step_has_products_of_several_parts_of_its_state(device):
    """The gradient of each product sums over the steps, within a turn that has only one."""

    @ht.operator("y[..., T], A[N, N], h[N] -> fit[...], means[..., T, N]")
    def kalman_filter(y, A, h):
        (N,) = h.shape

        def dot(a, b):
            return lang.sum(a[k] * b[k] for k in lang.range(N))

        def step(state, t):
            mean, spread, fit = state
            guess = lang.array(N, lambda i: dot(A[i], mean))
            prior = lang.array(
                (N, N), lambda i, j: dot(A[i], lang.array(N, lambda k: dot(spread[k], A[j])))
            )
            gain = lang.array(N, lambda i: dot(prior[i], h))
            variance, error = dot(h, gain) + 1, y[t] - dot(h, guess)
            mean = lang.array(N, lambda i: guess[i] + gain[i] * error / variance)
            spread = lang.array((N, N), lambda i, j: prior[i, j] - gain[i] * gain[j] / variance)
            return (mean, spread, fit - variance.log() - error**2 / variance), mean

        start = lang.array(N, lambda i: 0.0), lang.array((N, N), lambda i, j: (i == j) * 1.0), 0.0
        last, means = lang.scan(step, start, y.shape[0])
        return last[2], means

    y, A, h = doubles((3, 7), (3, 3), (3,))
    agrees_with_eager(kalman_filter, [y, A / 3, h], device)


def test_a_step_reads_its_state_at_its_own_index(device):
    @ht.operator("a[N, N] -> lower[N, N]")
    def cholesky(a):
        def step(rest, j):
            column = lang.array(a.shape[0], lambda i: (rest[i, j] / rest[j, j].sqrt()) * (i >= j))
            return lang.array(a.shape, lambda i, k: rest[i, k] - column[i] * column[k]), column

        columns = lang.scan(step, a, a.shape[0])[1]
        return lambda i, j: columns[j, i]

    (root,) = doubles((4, 9))
    assert_close(cholesky((root @ root.T).to(device)).cpu(), torch.linalg.cholesky(root @ root.T))
    agrees_with_eager(cholesky, [root @ root.T], device)


@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_that_are_read_at_other_times(reverse, device):
    """Nothing shows that the scan has a step, so the ranges of these reads seem to pass its end."""

    @ht.operator("a[..., T], W[3, 3] -> out[..., T]")
    def delayed(a, W, extra: int):
        def step(h, t):
            def unit(i):
                return (
                    lang.sum(W[i, j] * h[j // 2] for j in lang.range(3)) + lang.pad(a)[t]
                ).tanh()

            return (lang.array(3, unit),) * 2

        h = lang.scan(step, W[0], a.shape[0] + extra, reverse)[1]
        return lambda t: lang.pad(h)[t - 1, 0] * h[t % extra, 1] + h[t + extra, 2]

    agrees_with_eager(delayed, [*doubles((2, 7), (3, 3)), 3], device)


def test_a_choice_by_an_exponential_in_float32(device):
    """It becomes a loop's condition, which Halide would simplify as if floats did not round."""

    @ht.operator("q[T, D], k[T, D], v[T, E], gates[T, 2] -> out[T, E]")
    def matrix_lstm(q, k, v, gates):
        (T, D), E = q.shape, v.shape[1]

        def step(state, t):
            memory, keys, level = state
            kept = level + F.logsigmoid(gates[t, 0])
            level = kept.maximum(gates[t, 1])
            old, new = (kept - level).exp(), (gates[t, 1] - level).exp()
            memory = lang.array((D, E), lambda d, e: old * memory[d, e] + new * k[t, d] * v[t, e])
            keys = lang.array(D, lambda d: old * keys[d] + new * k[t, d])
            scale = lang.sum(keys[d] * q[t, d] for d in lang.range(D)).abs().maximum((-level).exp())
            out = lang.array(E, lambda e: lang.sum(memory[d, e] * q[t, d] for d in lang.range(D)))
            return (memory, keys, level), lang.array(E, lambda e: out[e] / scale)

        start = lang.array((D, E), lambda d, e: 0.0), lang.array(D, lambda d: 0.0), 0.0
        return lang.scan(step, start, T)[1]

    arguments = [torch.randn(40, width) for width in (3, 3, 4, 2)]
    agrees_with_eager(matrix_lstm, arguments, device, rtol=1e-3, atol=1e-3)


def test_a_large_state_is_kept_once_for_each_chunk(device):
    arguments = delta_arguments(67, 36)  # The last chunk is short.
    agrees_with_eager(delta_rule, arguments, device)


def test_the_memory_of_a_scan_is_far_less_than_its_states():
    text = ht.explain(delta_rule, *(t.float() for t in delta_arguments(1024, 128)))
    peaks = [line.split("at most ")[1].split()[:2] for line in text.splitlines() if "most" in line]
    units = {"bytes": 1, "KiB": 2**10, "MiB": 2**20}
    forward, backward = (float(amount) * units[unit.strip(",")] for amount, unit in peaks)
    every_state = 2 * 1024 * 128 * 128 * 4
    assert forward < every_state / 100 and backward < every_state / 8


def test_an_affine_scan_in_several_chunks(device):
    u, A, B = doubles((5, 2100), (5, 14), (14, 2100))
    agrees_with_eager(state_space, [u.abs(), -A.abs(), B], device)


def test_a_step_reads_where_its_state_is_largest(device):
    cloud = torch.rand(2, 300, 3)
    for count in (0, 1, 7):
        assert torch.equal(
            farthest_points(cloud.to(device), count).cpu(), farthest_points.eager(cloud, count)
        )


def test_a_pointwise_operator_may_reduce_its_state(device):
    @ht.operator("x[...] -> out[...]")
    def iterated(x):
        def step(h, t):
            return lang.array(3, lambda i: h[i] * x / lang.sum(h) + i + t), None

        return lang.scan(step, lang.array(3, lambda i: 1.0 + i), 4)[0][1]

    x = torch.rand(4, 5).T + 1
    assert_close(iterated(x.to(device)).cpu(), iterated.eager(x))


@pytest.mark.parametrize("steps", [0, 3])
def test_a_length_from_an_int(steps, device):
    @ht.operator("u[N], drive[N] -> out[N]")
    def mixed(u, drive, steps: int):
        def step(u, t):
            return lang.array(u.shape, lambda i: (lang.pad(u)[i - 1] + drive[i]).tanh()), None

        return lang.scan(step, u, steps)[0]

    u, drive = (t.to(device).requires_grad_() for t in doubles(5, 5))
    found, expected = (
        torch.autograd.grad(f(u, drive, steps).sum(), (u, drive), materialize_grads=True)
        for f in (mixed, mixed.eager)
    )
    assert_close(found, expected)


def test_only_a_ranges_own_steps_are_taken(device):
    """The widest range for every row would be 2**35 steps."""
    rows, count = 1 << 13, 1 << 21
    begin = torch.arange(rows) * 256
    column, entry, dense = torch.randint(50, (count,)), torch.randn(count), torch.randn(50, 2)
    taken = begin[:, None] + torch.arange(3)

    def expected(begin, end, column, entry, dense):
        return (entry[taken, None] * dense[column[taken]]).sum(1)

    arguments = [begin, begin + 3, column, entry, dense]
    found = passes(sparse_product, arguments, device, trained=[4])
    assert_close(found, passes(expected, arguments, "cpu", trained=[4]), rtol=1e-4, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("length", [2048, 9001])
def test_composed_steps_keep_nan_infinity_and_zeros_where_they_belong(length):
    a, b = torch.rand(8, length), torch.randn(8, length)
    keep = torch.ones(8, length, dtype=torch.bool)
    b[0, 5] = math.nan  # It stays.
    b[1, 5], keep[1, 700] = math.nan, False  # It ends at the reset.
    b[2, 5] = math.inf  # It stays infinite, though the product of the steps underflows.
    a[3], b[3] = 3, 0  # The product overflows, and the state stays 0.
    b[3, -20] = 1
    a[4, 900], b[4, 5] = 0, math.nan  # A factor of 0 is no reset.
    expected = b.clone()
    for t in range(1, length):
        expected[:, t] += torch.where(keep[:, t], a[:, t] * expected[:, t - 1], 0)
    found = packed_recurrence(a.cuda(), b.cuda(), keep.cuda()).cpu()
    assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
