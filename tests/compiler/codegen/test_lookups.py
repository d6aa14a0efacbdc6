"""Tables hold their values, and nothing in a tensor can send a read out of bounds."""

import gc
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...zoo import results, unary, x, y
from ..formulas import gradients, hl, operator

pytestmark = pytest.mark.compiler
WILD = [3.5, -3.5, 3e9, -3e9, 2.0**31, -(2.0**31), 1e30, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("signature", ["a[N] -> out[N]", "a[...] -> out[...]"])
def test_a_table_made_inside_generate(signature, device):
    def squares(a, out):
        table = hl.Buffer(np.arange(4096, dtype=np.float32) ** 2)
        out[hl._] = table[hl.clamp(hl.i32(a[hl._]), 0, 4095)] * a[hl._]
        del table
        gc.collect()
        np.full(4096, np.nan, np.float32)  # Takes the memory, if it was freed.

    op, a = unary(squares, signature), torch.arange(0.0, 4096, 7).to(device)
    for _ in range(2):
        assert_close(results(op, [a]), results(lambda a: a.detach() ** 2 * a, [a]))
    assert_close(op(a[:5].half()), (a[:5] ** 3).half())


def test_a_table_keeps_its_layout_and_its_origin(device):
    def shifted(a, out):
        table = hl.Buffer(np.arange(6, dtype=np.int16).reshape(2, 3).T)
        table.set_min([10, -1])
        out[x, y] = a[x, y] + table[x + 10, y - 1]

    result = unary(shifted, "a[3, 2] -> out[3, 2]")(torch.zeros(3, 2, device=device))
    assert result.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_table_under_a_hand_written_schedule():
    def squares(a, out):
        out[x] = hl.Buffer(np.arange(65536, dtype=np.float32) ** 2)[
            hl.clamp(hl.i32(a[x]), 0, 65535)
        ]

    a = torch.arange(65536.0)
    assert_close(unary(squares, schedule="manual")(a), a**2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_conversions_saturate(dtype, device):
    types = [hl.Int(32), hl.UInt(8), hl.Int(64), hl.Int(16)]

    @operator("a[N] -> out[4, N]", {"out": hl.Int(64)})
    def converted(g):
        g.out[x, y] = hl.mux(y, [hl.i64(hl.cast(each, g.a[x])) for each in types])

    a = torch.tensor(WILD, dtype=dtype)
    limits = map(torch.iinfo, (torch.int32, torch.uint8, torch.int64, torch.int16))
    expected = [
        [0 if v != v else int(min(max(v, i.min), i.max)) for v in a.tolist()] for i in limits
    ]
    assert converted(a.to(device)).tolist() == expected


def test_a_clamp_on_data_is_never_dropped(device):
    indices = [
        lambda p: hl.clamp(hl.i32(hl.abs(p)), 0, 15),
        lambda p: hl.clamp(hl.i32(hl.abs(hl.i32(p))), 0, 15),
        lambda p: hl.clamp(hl.i32(p * p) + 1, 1, 15),
        lambda p: hl.clamp(hl.max(hl.i32(p), 0) * 2 + 1, 0, 15),
        lambda p: hl.min(hl.max(hl.i32(p), 0), 15),
        lambda p: hl.i32(hl.clamp(p, 0, 15)),
        lambda p: hl.i32(p) % 16,
        lambda p: hl.unsafe_promise_clamped(hl.i32(p), 0, 15),
    ]

    @operator(f"t[16], p[N] -> out[{len(indices)}, N]")
    def lookups(g):
        g.out[x, y] = hl.mux(y, [g.t[index(g.p[x])] for index in indices])

    table, places = torch.arange(16.0).to(device), torch.tensor(WILD * 4).to(device)
    values = lookups(table, places)
    assert values[0, : len(WILD)].tolist() == [3, 3, *[15] * 7, 0]
    counts = torch.bincount(values.cpu().flatten().long(), minlength=16)
    assert gradients(lambda t: lookups(t, places), table)[0].tolist() == counts.tolist()


def test_rows_gathered_through_a_boundary_condition(device):
    @operator("a[H, W], rows[N] -> out[N, W]", {"rows": hl.Int(32)})
    def rows_of(g):
        source, smooth = hl.BoundaryConditions.mirror_image(g.a), hl.Func()
        smooth[x, y] = source[x - 1, y] + source[x + 1, y]
        edged = hl.BoundaryConditions.repeat_edge(smooth, [(0, g.a.width()), (0, g.a.height())])
        g.out[x, y] = edged[x, g.rows[y]]

    def reference(a, rows):
        padded = torch.cat([a[:, :1], a, a[:, -1:]], 1)
        return (padded[:, :-2] + padded[:, 2:])[rows.long().clamp(0, len(a) - 1)]

    rows = torch.tensor([2, -(2**31), 2**31 - 1, 2], dtype=torch.int32)
    arguments = [torch.randn(4, 5).to(device), rows.to(device)]
    assert_close(results(rows_of, arguments), results(reference, arguments))


def test_a_negative_offset_from_a_float(device):
    """Halide merges the conversion with a later cast to unsigned, if it can see both."""

    def moved(a, out):
        out[x] = a[hl.clamp(x + hl.i32(a[x]), 0, a.width() - 1)]

    a = torch.tensor([1.0, -1.0, -1.0], dtype=torch.float64, device=device)
    assert gradients(unary(moved), a)[0].tolist() == [1, 2, 0]


def test_where_arithmetic_differs_from_torchs():
    @operator("a[N], b[N] -> out[3, N]", dict.fromkeys(["a", "b", "out"], hl.Int(32)))
    def arithmetic(g):
        a, b = g.a[x], g.b[x]
        g.out[x, y] = hl.mux(y, [a // b, a % b, hl.i32(a > 0) + hl.i32(a > 1)])

    a, b = torch.tensor([[7, 7], [-2, 0]], dtype=torch.int32)
    assert arithmetic(a, b).tolist() == [[-3, 0], [1, 0], [2, 2]]


def test_no_comparison_is_true_of_nan(device):
    @operator("a[N] -> out[5, N]", {"out": hl.Bool()})
    def comparisons(g):
        a = g.a[x]
        g.out[x, y] = hl.mux(y, [a < 0, a <= 0, a == 0, a >= 0, a > 0])

    assert not comparisons(torch.full((40,), math.nan, device=device)).any()


def test_the_safe_form_for_a_hand_written_schedule():
    @operator("t[16], p[N] -> out[N]", schedule="manual", backward=False)
    def lookup(g):
        p = g.p[x]
        g.out[x] = g.t[hl.clamp(hl.i32(hl.select(hl.abs(p) < 1e6, p, 0)), 0, 15)]
        g.out.vectorize(x, 4, hl.TailStrategy.GuardWithIf)

    assert lookup(torch.arange(16.0), torch.tensor(WILD)).tolist() == [3, *[0] * 9]


def test_a_bound_and_an_offset_from_a_float_scalar(device):
    @ht.operator("t[16], p[N] -> out[N]")
    @hl.generator(name="binned")
    class binned:
        t = hl.InputBuffer(None, 1)
        p = hl.InputBuffer(None, 1)
        scale = hl.InputScalar(None)
        out = hl.OutputBuffer(None, 1)

        def generate(self):
            bounded = hl.i32(hl.clamp(self.p[x], 0, 1) * self.scale)
            moved = hl.clamp(hl.i32(self.p[x]) + hl.i32(-self.scale), 0, 15)
            self.out[x] = self.t[bounded] + 100 * self.t[moved]

    t, p = torch.arange(16.0).double(), torch.tensor([0.5, 12, math.nan]).double()
    first, second, any_bin = binned(t.to(device), p.to(device), 10.0).tolist()
    assert (first, second) == (5, 210) and any_bin in range(11)
