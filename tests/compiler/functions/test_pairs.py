"""Reductions over pairs take only the steps that they need, in both passes."""

import math
import re

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht
from benchmarks.recurrences import attention
from halide_torch import lang

from .comparing import doubles, passes

pytestmark = pytest.mark.compiler


@ht.operator("start[M]:int64, column[Z]:int64, q[N, D], k[N, D], v[N, V] -> out[N, V]")
def graph_attention(start, column, q, k, v):
    (N, D), (Z,), start = q.shape, column.shape, lang.pad(start)

    def edges(i):
        return lang.range(start[i].clamp(0, Z), start[i + 1].clamp(0, Z))

    def end(z):
        return column[z].clamp(0, N - 1)

    def weight(i, z):
        return lang.sum(q[i, d] * k[end(z), d] for d in lang.range(D)).exp()

    def out(i, c):
        total = lang.sum(weight(i, z) for z in edges(i))
        return lang.sum(weight(i, z) * v[end(z), c] for z in edges(i)) / (1 + total)

    return out


def dense_attention(start, column, q, k, v):
    rows = torch.arange(len(q)).repeat_interleave(start.diff())
    edges = q.new_zeros(len(q), len(q)).index_put((rows, column), q.new_ones(()), accumulate=True)
    weights = edges * (q @ k.T).exp()
    return weights @ v / (1 + weights.sum(1, keepdim=True))


def graph(nodes):
    start = torch.cat([torch.zeros(1).long(), torch.randint(6, (nodes,)).cumsum(0)])
    return [start, torch.randint(nodes, (start[-1],)), *doubles((nodes, 5), (nodes, 5), (nodes, 3))]


@pytest.mark.parametrize("nodes", [7, 300])
def test_a_reduction_within_a_segment(nodes, device):
    arguments = graph(nodes)
    expected = passes(dense_attention, arguments, "cpu")
    assert_close(passes(graph_attention, arguments, device), expected)


def test_no_table_has_a_place_for_each_node_and_each_edge():
    text = ht.explain(graph_attention, *graph(100_000))
    forward, backward = map(float, re.findall(r"at most ([\d.]+) MiB", text))
    assert max(forward, backward) < 32


@ht.operator("x[P, K], y[Q, K] -> near[P], far[P]")
def extremes(x, y):
    Q, K = y.shape

    def square(p, q):
        return lang.sum((x[p, k] - y[q, k]).square() for k in lang.range(K))

    return (
        lambda p: lang.amin(square(p, q) for q in lang.range(Q)),
        lambda p: lang.amax(square(p, q) for q in lang.range(Q)),
    )


def dense_extremes(x, y):
    squares = (x[:, None] - y).square().sum(2)
    return squares.amin(1), squares.amax(1)


@pytest.mark.parametrize("kind", ["distinct", "tied", "not a number", "infinite"])
def test_a_long_extreme_finds_every_winner(kind, device):
    x, y = doubles((131, 2), (531, 2))
    if kind == "tied":
        x, y = x.mul(2).round(), y.mul(2).round()
    x[3, 0] = {"not a number": math.nan, "infinite": math.inf}.get(kind, 0)
    y[-1] = x[5]  # A winner in the last block, which is not whole.
    ours, expected = passes(extremes, [x, y], device), passes(dense_extremes, [x, y], "cpu")
    count = 3 if kind == "not a number" else 4  # Torch's NaN has no winner, so all get 0 / 0.
    assert_close(ours[:count], expected[:count], equal_nan=True)


def test_long_attention_passes_over_its_table_once_in_backward():
    q, k, v = (torch.empty(4, 16384, 64) for _ in "qkv")
    backward = ht.explain(attention, q, k, v).partition("(backward")[2]
    assert backward.count("256 turns") == 1
