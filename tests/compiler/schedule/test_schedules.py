"""Hand-written schedules, named autoschedulers, and CUDA pipelines that must be refused."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht

from ...modes import deterministic
from ...simulator import control
from ...zoo import each_case, hl, n, over, results, unary, x, y
from ..formulas import operator

pytestmark = pytest.mark.compiler
GUARD = hl.TailStrategy.GuardWithIf


def blur_reference(a):
    rows = a[:-1] + a[1:]
    return rows[:, :-1] * rows[:, 1:]


def blur_operator(schedule=None, scheduler=None):
    @ht.operator("a[H, W] -> out[H - 1, W - 1]", schedule=schedule)
    @hl.generator(name="blur")
    class blur:
        a = hl.InputBuffer(None, 2)
        out = hl.OutputBuffer(None, 2)

        def generate(self):
            self.rows = hl.Func("rows")
            self.rows[x, y] = self.a[x, y] + self.a[x, y + 1]
            self.out[x, y] = self.rows[x, y] * self.rows[x + 1, y]
            if schedule == "manual":
                scheduler(self)

        def schedule(self):
            return scheduler(self)

    return blur


def by_rows(self):
    self.out.parallel(y).vectorize(x, 8, GUARD)
    self.rows.compute_at(self.out, y).vectorize(x, 8, GUARD)


def by_device(self):
    if self.target().has_gpu_feature():
        lane, block, thread = hl.vars("lane block thread")
        self.out.split(x, x, lane, 4, GUARD).vectorize(lane).gpu_tile(x, block, thread, 32, GUARD)
    else:
        by_rows(self)


@pytest.mark.parametrize("schedule", [None, "manual"])
def test_a_hand_schedule_leaves_the_gradient_right(schedule, device):
    a = torch.randn(5, 22).to(device)[:, 1:]
    assert_close(results(blur_operator(schedule, by_device), [a]), results(blur_reference, [a]))


def test_a_schedule_may_leave_a_device_to_the_automatic_one(device):
    op = blur_operator(
        None, lambda self: NotImplemented if self.target().has_gpu_feature() else by_rows(self)
    )
    a = torch.randn(5, 21).to(device)
    assert_close(op(a), blur_reference(a))


def test_a_schedule_in_generate_needs_manual(tmp_path, monkeypatch):
    monkeypatch.setenv("HALIDE_TORCH_CACHE", str(tmp_path))  # Only a build warns.

    def doubled(a, out):
        out[x] = 2 * a[x]
        out.vectorize(x, 8)

    with pytest.warns(RuntimeWarning, match='pass schedule="manual"'):
        assert unary(doubled)(torch.ones(3)).tolist() == [2, 2, 2]


def test_a_pointwise_operator_with_its_own_schedule():
    def squared(a, out):
        out[hl._] = a[hl._] * a[hl._]
        out.vectorize(out.args()[0], 8, GUARD)

    a = torch.randn(3, 4, 5).permute(1, 2, 0)
    op = unary(squared, "a[...] -> out[...]", schedule="manual")
    assert_close(results(op, [a]), results(torch.square, [a]))
    assert op(a).stride() == a.stride()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Mullapudi2016", "Li2018", "Adams2019"])
def test_sizes_that_an_autoscheduled_kernel_rejects_fall_back(name):
    op = blur_operator(name)
    for shape in [(200, 300), (2, 2), (3, 5)]:
        a = torch.randn(shape)
        assert_close(op(a), blur_reference(a))


def test_an_autoscheduler_has_a_time_limit(monkeypatch):
    monkeypatch.setattr("halide_torch._compiler.build.first_use.AUTOSCHEDULER_SECONDS", 0.01)
    a = torch.randn(9, 9, dtype=torch.float64)
    with pytest.warns(UserWarning, match="Adams2019 gave no schedule.*more than 0.01 s"):
        assert_close(blur_operator("Adams2019")(a), blur_reference(a))


@each_case("stencil", "reduction", "pairwise", "softmax", "pointwise")
@pytest.mark.parametrize("path", [(), (1,)], ids=["forward", "backward"])
def test_the_automatic_schedule_is_vectorized_and_parallel(case, path, tmp_path):
    from halide_torch._compiler.build.cache import Cache
    from halide_torch._compiler.build.kernels import KernelRequest, build_kernel
    from halide_torch._spec.operators import KernelId

    def lowered(target):
        kernel = KernelId(case.op.__name__, path, "float32", target)
        request = KernelRequest(case.op._declaration, kernel, emit=("stmt",))
        return build_kernel(request, Cache(tmp_path)).file(".stmt").read_text()

    cpu, cuda = lowered("baseline"), lowered("cuda")
    # The launcher gives a pointwise kernel's elements to the threads.
    assert ("parallel (" in cpu) != case.op._declaration.spec.strided and "ramp(" in cpu
    marks = (
        ["gpu_block", "gpu_thread"]
        if case.op._declaration.spec.strided
        else ["blockIdx", "threadIdx"]
    )
    assert all(mark in cuda for mark in marks)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 33, 70, 37)])
def test_a_sum_in_blocks(sizes, device):
    @ht.operator("a[N, I, K], b[K, J] -> out[N, I, J]")
    @hl.generator(name="product")
    class product:
        a = hl.InputBuffer(None, 3)
        b = hl.InputBuffer(None, 2)
        out = hl.OutputBuffer(None, 3)

        def generate(self):
            r = over(self.a)
            self.out[x, y, n] = hl.sum(self.a[r, y, n] * self.b[x, r])

    arguments = [torch.randn(sizes[:3]).to(device), torch.randn(sizes[2:]).to(device)]
    expected = results(lambda a, b: (a[..., None] * b).sum(2), arguments)
    assert_close(results(product, arguments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_pointwise_operator_may_widen_its_vectors(dtype, device):
    def wide_root(a, out):
        out[hl._] = hl.cast(a.type(), hl.sqrt(hl.f64(a[hl._])) + hl.i64(a[hl._] * 4) % 3)

    op, a = unary(wide_root, "a[...] -> out[...]", backward=False), torch.rand(9, 301).to(dtype)
    for view in (lambda t: t, lambda t: t[:, 1:], lambda t: t[:, :7]):
        expected = view(a.double().sqrt() + (a * 4).long() % 3).to(dtype)
        assert_close(op(view(a.to(device))).cpu(), expected)


def total(a, out):
    r = hl.RDom([(0, a.dim(index).extent()) for index in range(a.dimensions())])
    out[()] = hl.sum(a[tuple(r[index] for index in range(a.dimensions()))])


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 33), (7, 41, 5), (1, 1, 8300)], ids=str)
def test_a_sum_in_parts(shape, device):
    a = torch.randint(-9, 10, shape).float()
    for signature, terms in (("a[N, H, W] -> out[]", a), ("a[N] -> out[]", a.flatten())):
        assert unary(total, signature, backward=False)(terms.to(device)).item() == a.sum().item()


@pytest.mark.cuda
@pytest.mark.simulator
@pytest.mark.parametrize("shape", [(2, 128, 64), (16384,)], ids=str)
def test_a_sum_in_parts_has_many_threads(shape):
    op = unary(total, f"a[{', '.join('NHW'[: len(shape)])}] -> out[]", backward=False)
    a = torch.ones(shape, device="cuda")
    with control.record() as recording:
        assert op(a).item() == a.numel()
    assert max(launch.grid[0] * launch.block[0] for launch in recording.launches) == 1024


def test_a_scatter_of_negated_terms(device):
    def debts(a, out):
        r = hl.RDom([(0, a.dim(0).extent()), (0, a.dim(1).extent())])
        out[x] = hl.cast(a.type(), 0)
        out[r.y % 2] += -a[r.x, r.y]

    op = unary(debts, "a[H, W] -> out[2]", backward=False)
    assert op(torch.arange(6.0).view(3, 2).to(device)).tolist() == [-10, -5]


def test_a_scatter_into_narrow_integers(device):
    def counts(a, out):
        tally, r = hl.Func(), over(a)
        tally[x] = hl.i16(0)
        tally[r % 2] += hl.i16(a[r])
        out[x] = hl.cast(a.type(), tally[x])

    op = unary(counts, "a[N] -> out[2]", backward=False)
    assert op(torch.arange(6.0).to(device)).tolist() == [6, 9]


@pytest.mark.parametrize("length", [8, 40_000])
def test_steps_that_add_the_same_term_at_the_same_place_all_count(length, device):
    def counts(a, out):
        r = hl.RDom([(0, 4), (0, a.dim(0).extent())])
        out[x] = hl.cast(a.type(), 0)
        out[hl.clamp(hl.i32(a[r.y // 4]), 0, a.dim(0).extent() - 1)] += 1

    op = unary(counts, "a[N] -> out[N]", backward=False)
    expected = torch.zeros(length).index_fill(0, torch.arange(length // 4), 16)
    assert torch.equal(op(torch.arange(float(length)).to(device)).cpu(), expected)


@pytest.mark.parametrize(
    "index", [lambda r: r, lambda r: hl.clamp(r, 0, 2)], ids=["own", "clamped"]
)
def test_two_negative_extents_make_an_empty_domain(index, device):
    def interior(a, out):
        r = hl.RDom([(0, a.dim(0).extent() - 5), (0, a.dim(1).extent() - 5), (0, 2)])
        out[x, y, n] = hl.cast(a.type(), 0)
        out[index(r.x), r.y, n] += hl.BoundaryConditions.repeat_edge(a)[r.x, r.y, n]

    op = unary(interior, "a[N, H, W] -> out[N, H, W]", backward=False)
    assert not op(torch.ones(1, 3, 3, device=device)).any()
    assert op(torch.ones(2, 7, 8, device=device)).sum().item() == 2 * 2 * 3 * 2


@pytest.mark.parametrize("bins", [1, 2])
def test_a_condition_that_reads_the_total_keeps_its_order(bins, device):
    def capped(a, out):
        r, total = hl.RDom([(0, a.dim(0).extent())]), hl.Func()
        place = (r.x % 2,) if bins == 2 else ()
        total[(x,) if place else ()] = hl.cast(a.type(), 0)
        r.where(total[place] < 10)
        total[place] += a[r.x]
        out[x] = total[(x,) if place else ()]

    op = unary(capped, "a[N] -> out[2]", backward=False)
    with deterministic():
        assert op(torch.ones(500, device=device)).tolist() == [10, 10]


def pair_counts(a, out):
    r = hl.RDom([(0, a.dim(0).extent())] * 2)
    r.where(r.x == r.y)
    out[x] = hl.cast(a.type(), 0)
    out[(r.x * 3 + r.y * 2) % 2] += a[r.x]


@pytest.mark.cuda
def test_a_scatters_threads_share_out_its_steps():
    op = unary(pair_counts, "a[N] -> out[2]", backward=False)
    for size in (1, 7, 23, 71):
        a = torch.arange(float(size))
        assert op(a.cuda()).tolist() == [a[::2].sum(), a[1::2].sum()]
    with deterministic():
        assert op(a.cuda()).tolist() == [a[::2].sum(), a[1::2].sum()]


@pytest.mark.hardware
def test_a_scatter_of_more_than_2_to_the_32_steps():
    op = unary(pair_counts, "a[N] -> out[2]", backward=False)
    assert op(torch.ones(70_000, device="cuda")).tolist() == [35_000, 35_000]


def test_a_gradient_that_sums_by_index(device):
    @ht.operator("a[I, K], b[J, K] -> out[I, J]")
    @hl.generator(name="squared_distances")
    class squared_distances:
        a = hl.InputBuffer(None, 2)
        b = hl.InputBuffer(None, 2)
        out = hl.OutputBuffer(None, 2)

        def generate(self):
            r = over(self.a)
            difference = self.a[r, y] - self.b[r, x]
            self.out[x, y] = hl.sum(difference * difference)

    arguments = [torch.randn(rows, 3).to(device) for rows in (50, 7)]
    expected = results(lambda a, b: (a[:, None] - b).square().sum(-1), arguments)
    assert_close(results(squared_distances, arguments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "step",
    [lambda old, new: old + new * (old + 1) * (old + 1), lambda old, new: (old + new) * 0.5],
    ids=["term_reads_the_total", "sum_inside_a_product"],
)
def test_a_scatter_that_is_no_plain_sum_keeps_its_order(step, device):
    def running(a, out):
        r = over(a)
        out[x] = hl.cast(a.type(), 0)
        out[r % 2] = step(out[r % 2], a[r])

    a, expected = torch.rand(40) / 50, torch.zeros(2)
    for index, value in enumerate(a):
        expected[index % 2] = step(expected[index % 2], value)
    op = unary(running, "a[N] -> out[2]", backward=False)
    with deterministic():
        assert_close(op(a.to(device)).cpu(), expected)


@pytest.mark.cuda
def test_a_host_stage_is_refused_by_name():
    def rows_on_the_host(self):
        self.rows.compute_root()
        if self.target().has_gpu_feature():
            self.out.gpu_tile(x, hl.Var(), hl.Var(), 32, GUARD)

    a = torch.randn(4, 5)
    for scheduler, stage in ((rows_on_the_host, "rows"), (by_rows, "out")):
        op = blur_operator(None, scheduler)
        with pytest.raises(RuntimeError, match=f"blur.*the stage '{stage}' .* on the host"):
            op(a.to("cuda"))
        assert_close(op(a), blur_reference(a))


@pytest.mark.cuda
def test_an_embedded_buffer_is_refused_under_a_hand_schedule_alone():
    def weighted(a, out):
        out[x] = a[x] * hl.Buffer(np.float32([1, 2]), "weights").copy()[x % 2]

    def by_hand(a, out):
        weighted(a, out)
        out.gpu_tile(x, hl.Var(), hl.Var(), 32, GUARD)

    for device in ("cpu", "cuda"):
        assert unary(weighted)(torch.ones(4, device=device)).tolist() == [1, 2, 1, 2]
    with pytest.raises(RuntimeError, match=r"by_hand.*embeds the Buffer"):
        unary(by_hand, schedule="manual")(torch.ones(4, device="cuda"))


@pytest.mark.cuda
def test_host_threads_around_a_gpu_stage_are_refused_by_name():
    def rows_in_parallel(self):
        self.out.gpu_tile(x, hl.Var(), hl.Var(), 32, GUARD).parallel(y)

    def producer_apart(self):
        self.out.gpu_tile(x, hl.Var(), hl.Var(), 32, GUARD)
        self.rows.compute_root().gpu_tile(x, hl.Var(), hl.Var(), 32, GUARD).async_()

    for scheduler, stage in ((rows_in_parallel, "out"), (producer_apart, "rows")):
        with pytest.raises(
            RuntimeError, match=rf"blur.*the stage '{stage}' is parallel\(\) or async_"
        ):
            blur_operator(None, scheduler)(torch.ones(4, 5, device="cuda"))


def test_counting_with_no_use_of_the_counter(device):
    def tally(a, out):
        r = hl.RDom([(0, a.width())])
        r.where(a[r.x] > 0)
        out[x] = hl.cast(a.type(), 0)
        out[hl.clamp(hl.i32(a[0]), 0, 1)] += hl.select(r.x >= 0, a[0], a[0])

    assert unary(tally, "a[N] -> out[2]")(torch.ones(40, device=device)).tolist() == [0, 40]


@pytest.mark.parametrize("width", [5, 9, 10, 16])
def test_a_short_row_of_odd_length_is_upsampled(width):
    @operator("a[N, W] -> out[N, 2 * W - 1]")
    def doubled(g):
        g.out[x, y] = (g.a[x // 2, y] + g.a[(x + 1) // 2, y]) / 2

    a, places = torch.rand(4096, width), torch.arange(2 * width - 1)
    torch.testing.assert_close(doubled(a), (a[:, places // 2] + a[:, (places + 1) // 2]) / 2)
