"""add, mul and muladd give torch's values, dtypes and layouts."""

import gc
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import halide_torch as ht

from .operations import DTYPES, FUNCTIONS, OPS, each, significant_strides
from .processes import run


def rounded_once(operation, operands):
    dtype = operation.eager(*operands).dtype
    wide = torch.promote_types(dtype, torch.float32)
    return operation.eager(*(x.to(dtype if x.dim() else wide).to(wide) for x in operands)).to(dtype)


def assert_same(actual, expected):
    """Bit for bit on the CPU. A GPU may fuse the multiplication and the addition."""
    exact = {"rtol": 0, "atol": 0} if actual.device.type == "cpu" else {}
    assert_close(actual, expected, equal_nan=True, **exact)


@each(FUNCTIONS | OPS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_values(operation, dtype, device):
    for shape in [(), (0,), (3, 0, 2), (1,), (17,), (5, 33), (70001,), (2, 1, 3, 1, 2, 3, 2)]:
        operands = operation.operands(*shape, dtype=dtype, device=device)
        assert_same(operation.ours(*operands), rounded_once(operation, operands))


@st.composite
def views(draw, count):
    """Tensors that broadcast together, each permuted, sliced, offset or expanded."""
    shape = draw(
        st.lists(st.sampled_from([1, 2, 3, 5, 18]), max_size=5).filter(
            lambda s: math.prod(s) < 5000
        )
    )
    dtype = draw(st.sampled_from(DTYPES))
    recipes = []
    for _ in range(count):
        own = shape[draw(st.sampled_from([0, 0, 0, 1, len(shape)])) :]
        kinds = [
            draw(st.sampled_from(["dense"] * 4 + ["step", "offset", "one", "expand"])) for _ in own
        ]
        order = draw(st.permutations(range(len(own))))
        recipes.append((own, kinds, order, draw(st.sampled_from([dtype] * 12 + DTYPES))))
    return recipes


def make_view(recipe, device):
    shape, kinds, order, dtype = recipe
    held = {"dense": lambda n: n, "step": lambda n: 2 * n, "offset": lambda n: n + 1}
    cuts = {"step": slice(None, None, 2), "offset": slice(1, None)}
    sizes = [held.get(kind, lambda n: 1)(size) for size, kind in zip(shape, kinds, strict=True)]
    base = torch.randn([sizes[d] for d in order]).to(device, dtype)
    view = base.permute([order.index(d) for d in range(len(shape))])
    view = view[tuple(cuts.get(kind, slice(None)) for kind in kinds)]
    return view.expand(
        [n if kind == "expand" else -1 for n, kind in zip(shape, kinds, strict=True)]
    )


@each(FUNCTIONS)
@settings(max_examples=150)
@given(data=st.data())
def test_any_shapes_strides_and_dtypes(operation, device, data):
    operands = [make_view(recipe, device) for recipe in data.draw(views(operation.arity))]
    result = operation.ours(*operands)
    dtype = torch.addcmul(*operands).dtype if operation.arity == 3 else torch.result_type(*operands)
    wide = torch.promote_types(dtype, torch.float32)
    by_value = [x.dim() == 0 and device == "cpu" for x in operands]
    widened = [
        (x if kept else x.to(dtype)).to(wide) for x, kept in zip(operands, by_value, strict=True)
    ]
    assert_same(result, operation.eager(*widened).to(dtype))

    described = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in operands
    ]
    meta = operation.ours(*described)
    assert (meta.shape, meta.stride(), meta.dtype) == (result.shape, result.stride(), result.dtype)
    if len({x.dtype for x in operands}) == 1 and device == "cpu":
        one_pass = torch.lerp if operation.arity == 3 else torch.add
        assert significant_strides(result) == significant_strides(one_pass(*operands))


@each(FUNCTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [3, 12, 24, 257, 40_001])
def test_each_form_of_the_cpu_loop(operation, dtype, width):
    height = 100_000 // width + 1
    *others, base = torch.randn(operation.arity, height, 2 * width).to(dtype)
    dense = base[:, :width].contiguous()
    for last in (dense, dense[0], dense[:, :1], dense.t().contiguous().t(), base[:, ::2]):
        for columns in (slice(width), slice(None, None, 2)):
            operands = [*(other[:, columns] for other in others), last]
            assert_same(operation.ours(*operands), rounded_once(operation, operands))


@each(FUNCTIONS)
def test_channels_last_is_kept(operation, device):
    image = torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
    operands = [image, *torch.randn(operation.arity - 1, 3, 1, 1).to(device)]
    assert_close(operation.ours(*operands), operation.eager(*operands), check_stride=True)


def test_views_are_not_copied():
    base = torch.randn(64, 64)
    views = [base.t(), base[:, ::2], base[1:, 1:], base[:1].expand(64, 64)]
    for view in views:
        with torch.profiler.profile() as profile:
            ht.muladd(view, view[0], view[:, :1])
        assert not any("copy" in event.name or "clone" in event.name for event in profile.events())


@each(FUNCTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values(operation, dtype, device):
    largest = torch.finfo(torch.float16).max
    special = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, largest]
    columns = torch.tensor(list(itertools.product(special, repeat=operation.arity)), dtype=dtype)
    operands = list(columns.t().contiguous().to(device))
    result, expected = operation.ours(*operands), rounded_once(operation, operands)
    assert_same(result, expected)
    assert torch.equal(result.signbit() & ~result.isnan(), expected.signbit() & ~expected.isnan())


@pytest.mark.parametrize("variant", ["default", "avx2", "avx512"])
def test_each_cpu_variant(variant):
    order = ["DEFAULT", "AVX2", "AVX512"]
    best = torch.backends.cpu.get_cpu_capability()
    if variant != "default" and (
        best not in order or order.index(variant.upper()) > order.index(best)
    ):
        pytest.skip(f"this CPU cannot run {variant}")
    script = """
        import torch, halide_torch as ht
        from halide_torch._runtime.execute.kernels import cpu_variant
        every_half = torch.arange(-2**15, 2**15, dtype=torch.int16)
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            half = dtype.itemsize == 2
            a = every_half.view(dtype) if half else torch.randn(2**16, dtype=dtype)
            b, c = a[torch.randperm(len(a))], torch.randn(len(a)).to(dtype)
            wide = torch.float32 if half else dtype
            for step in (1, 3):
                x, y, z = a[::step], b[::step], c[::step]
                expected = (x.to(wide) * y.to(wide) + z.to(wide)).to(dtype)
                result = ht.muladd(x, y, z)
                torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        image = torch.rand(1, 3, 20, 37)
        torch.testing.assert_close(ht.imaging.pixel_conv(image, image[:, :1]), image * image[:, :1])
        torch.testing.assert_close(ht.imaging.ssim(image, image), torch.tensor(1.0))
        print(cpu_variant())
    """
    assert run(script, ATEN_CPU_CAPABILITY=variant).split()[-1] == variant.replace(
        "default", "baseline"
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numbers_in_any_place(dtype, device):
    for x in (torch.randn(37).to(device, dtype), torch.randn(()).to(device, dtype)):
        wide = x.to(torch.promote_types(dtype, torch.float32))
        assert_same(ht.add(x, 2), (wide + 2).to(dtype))
        assert_same(ht.add(True, x), (wide + 1).to(dtype))
        assert_same(ht.mul(0.1, x), (wide * 0.1).to(dtype))
        assert_same(ht.muladd(x, 0.3, -2), (wide * 0.3 - 2).to(dtype))
        assert_same(ht.muladd(2, 0.25, x), (wide + 0.5).to(dtype))
        assert_same(ht.mul(x, 1e300), (wide * 1e300).to(dtype))


def test_a_number_is_not_rounded_to_a_half_type(device):
    small = torch.tensor([0.001, -0.002], dtype=torch.float16, device=device)
    assert_same(ht.mul(small, 1e6), (small.float() * 1e6).half())


def test_promotion(device):
    kinds = [torch.bool, torch.int32, torch.int64, *DTYPES]
    for first, second, shape in itertools.product(kinds, DTYPES, [(), (4,)]):
        a, b = torch.randint(0, 5, (4,)).to(device, first), torch.randn(shape).to(device, second)
        assert_close(ht.add(a, b), a + b)
        assert_close(ht.mul(b, a), b * a)
    counts = torch.arange(4, device=device)
    assert_close(ht.add(counts, 0.5), counts + 0.5)
    assert_close(ht.muladd(counts, counts, 0.5), counts * counts + 0.5)


def test_no_reference_to_an_input_is_kept():
    a, b = torch.randn(3), torch.randn(3).double()
    ht.add(a, b)
    with pytest.raises(RuntimeError):
        ht.add(a, b[:2])
    gc.collect()
    assert a._use_count() == 1


def test_lazily_negated_and_zero_tensors(device):
    x = torch.randn(5, dtype=torch.complex64).to(device).conj().imag
    assert_close(ht.add(x, x), x + x)
    assert_close(ht.add(torch._efficientzerotensor(5, device=device), x), x.resolve_neg())


def test_more_than_2_to_the_31_elements():
    rows, columns = torch.randn(2**16 + 1, 1).half(), torch.randn(2**15).half()
    total = ht.add(rows, columns)
    assert total.numel() > 2**31
    for row in (0, 2**14, 2**15 + 1, 2**16 - 1, 2**16):
        assert_same(total[row], rows[row] + columns)
    flat = total.view(-1)
    expected = flat[:: 2**20 - 1] * 2, flat[-99:] * 2
    ht.mul(flat, 2, out=flat)
    assert_close((flat[:: 2**20 - 1], flat[-99:]), expected)


def test_strides_past_2_to_the_31():
    untouched = torch.empty(2**32 + 64, dtype=torch.float16)
    view = untouched.as_strided((3, 5), (2**31 + 3, 2)).copy_(torch.randn(3, 5))
    assert_same(ht.add(view, view), view + view)
    assert_same(ht.mul(view[:, 0], 3), view[:, 0] * 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_out(dtype, device):
    a, b, c = torch.randn(3, 7, 37).to(device, dtype)
    for out in (torch.empty_like(a), a.new_empty(37, 7).t(), a.new_empty(7, 74)[:, ::2]):
        version = out._version
        assert ht.add(a, b, out=out) is out
        assert_same(out, ht.add(a, b))
        assert out._version > version
        assert_same(ht.mul(a, 3, out=out), ht.mul(a, 3))
        assert_same(ht.muladd(a, b[0], c, out=out), ht.muladd(a, b[0], c))


def test_in_place(device):
    for size in (1, 37, 70001):
        a, b = torch.randn(2, size).to(device)
        expected = ht.muladd(a, b, a)
        assert_same(ht.muladd(a, b, a, out=a), expected)


def test_out_may_interleave_with_an_input(device):
    x = torch.randn(4, 41).to(device)
    expected = x[:, :-1] + 1
    assert_same(ht.add(x[:, :-1], 1, out=x[:, 1:]), expected)


def test_add_out_takes_any_requires_grad(device):
    a, b, out = (torch.randn(5).to(device).requires_grad_() for _ in range(3))
    assert torch.ops.halide_torch.add_out.default(a, b, out) is None
    assert_same(out.detach(), (a + b).detach())
    assert out.grad_fn is None
