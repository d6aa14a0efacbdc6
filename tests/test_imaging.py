"""The imaging operators against plain PyTorch, scikit-image and pytorch-msssim."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import halide_torch as ht
from benchmarks import imaging_references as references

from .modes import deterministic

FLOATS = [torch.float32, torch.float64]
# Relative to the largest expected value. SSIM's variances are differences of nearby numbers.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}


def slice_inputs(batch, height, width, cells=(4, 3, 5)):
    # A fifth of the guide lies outside 0 to 1.
    guide = torch.rand(batch, height, width) * 1.25 - 0.125
    return [torch.randn(batch, 12, *cells), guide, torch.rand(batch, 3, height, width)]


def conv_inputs(batch, height, width, channels=3, size=3):
    return [torch.rand(batch, channels, height, width), torch.randn(batch, size**2, height, width)]


def ssim_inputs(batch, height, width, channels=2):
    a = torch.rand(batch, channels, height, width)
    return [a, a + 0.2 * torch.randn_like(a)]


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: Callable
    scalars: tuple = ()

    def __call__(self, *tensors):
        return getattr(ht.imaging, self.name)(*tensors)

    def reference(self, *tensors):
        return getattr(references, self.name)(*tensors)

    def small_inputs(self, device="cpu", dtype=torch.float32):
        return [tensor.to(device, dtype) for tensor in self.inputs(2, 6, 7)]


SLICE = Operator("bilateral_slice_apply", slice_inputs)
CONV = Operator("pixel_conv", conv_inputs)
SSIM = Operator("ssim_map", ssim_inputs, (1.0,))


@pytest.fixture(params=[SLICE, CONV, SSIM], ids=lambda operator: operator.name)
def operator(request):
    return request.param


def value_and_gradients(function, inputs, upstream=None):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


def assert_all_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(theirs.abs().max().item(), 1)
        assert_close(ours.cpu().double(), theirs.cpu().double(), rtol=0, atol=tolerance * scale)


def assert_matches_reference(operator, inputs, device, dtype):
    actual = value_and_gradients(operator, [tensor.to(device, dtype) for tensor in inputs])
    expected = value_and_gradients(operator.reference, [tensor.double() for tensor in inputs])
    assert {(tensor.device.type, tensor.dtype) for tensor in actual} == {(device, dtype)}
    assert_all_close(actual, expected, TOLERANCE[dtype])


# Values and gradients


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 9), (2, 5, 1), (2, 19, 35)], ids=str)
def test_small_images(operator, shape, device, dtype):
    assert_matches_reference(operator, operator.inputs(*shape), device, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 131, 67), (2, 7, 1031), (1, 261, 5), (1, 32, 128)], ids=str)
def test_images_of_several_cpu_tiles(operator, shape, dtype):
    assert_matches_reference(operator, operator.inputs(*shape), "cpu", dtype)


def test_every_remainder_of_a_vector_and_a_strip(operator):
    for size in range(1, 71):
        assert_matches_reference(
            operator, operator.inputs(1, 71 - size, size), "cpu", torch.float32
        )


@pytest.mark.parametrize(
    "cells", [(1, 1, 1), (2, 1, 3), (1, 4, 1), (3, 2, 2), (8, 16, 16), (2, 75, 13)], ids=str
)
def test_slice_with_grids_coarser_and_finer_than_the_image(cells, device):
    height = 70 if math.prod(cells) < 20 or device == "cpu" else 5
    assert_matches_reference(SLICE, slice_inputs(1, height, 6, cells), device, torch.float64)


def test_slice_of_identity_maps_returns_the_image(device):
    _, guide, image = SLICE.small_inputs(device)
    grid = torch.eye(3, 4).view(1, 12, 1, 1, 1).expand(2, 12, 4, 3, 5).to(device)
    assert torch.equal(SLICE(grid, guide, image).cpu(), image.cpu())


def test_slice_at_the_centres_of_planes(device):
    """The guide's gradient jumps there, and takes the side that grid_sample takes."""
    grid, _, image = slice_inputs(1, 1, 9)
    guide = torch.linspace(0, 1, 9).view(1, 1, 9)
    assert_matches_reference(SLICE, [grid, guide, image], device, torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_slice_clamps_huge_guides(device, dtype):
    grid, guide, image = slice_inputs(1, 3, 37)
    huge = torch.tensor([math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e10])
    guide[0, 1, 2::5] = huge
    actual = value_and_gradients(SLICE, [t.to(device, dtype) for t in (grid, guide, image)])
    tamed = [tensor.double() for tensor in (grid, guide.clamp(-1, 2), image)]
    assert_all_close(actual, value_and_gradients(SLICE.reference, tamed), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_guide_spoils_only_its_own_pixel_and_cells(device, dtype):
    inputs = [tensor.to(dtype) for tensor in slice_inputs(2, 9, 37)]
    clean = value_and_gradients(SLICE, [tensor.to(device) for tensor in inputs])
    inputs[1][1, 3, 20] = math.nan
    results = value_and_gradients(SLICE, [tensor.to(device) for tensor in inputs])
    out, d_grid, d_guide, d_image = (tensor.cpu() for tensor in results)

    spoiled = inputs[1].isnan()[:, None].expand_as(out)
    for actual, expected in ((out, clean[0]), (d_image, clean[3])):
        assert torch.equal(actual.isnan(), spoiled)
        assert torch.equal(actual[~spoiled], expected.cpu()[~spoiled])
    assert torch.equal(d_guide, clean[2].cpu().masked_fill(spoiled[:, 0], 0))
    assert torch.equal(d_grid[0], clean[1].cpu()[0])
    assert d_grid[1].isnan().sum() == 12 * 8


@pytest.mark.parametrize(("size", "channels"), [(1, 2), (3, 1), (5, 3), (7, 4), (9, 7), (13, 1)])
def test_pixel_conv_equals_unfold(size, channels, device):
    def by_unfolding(image, weights):
        patches = F.unfold(image, size, padding=size // 2).view(1, channels, *weights.shape[1:])
        return (patches * weights[:, None]).sum(2)

    shape = (1, 21, 75) if device == "cpu" else (1, 4, 6)
    inputs = conv_inputs(*shape, channels, size)
    actual = value_and_gradients(CONV, [tensor.to(device) for tensor in inputs])
    assert_all_close(actual, value_and_gradients(by_unfolding, inputs), TOLERANCE[torch.float32])


def test_an_infinite_weight_reaches_only_the_pixel_under_its_tap(device):
    image, weights = conv_inputs(1, 4, 5, channels=1)
    weights[0, 5, 2, 0] = math.inf  # The tap to the right, of a pixel on the border.
    _, d_image, _ = value_and_gradients(CONV, [image.to(device), weights.to(device)])
    assert (~d_image.cpu().isfinite()).nonzero().tolist() == [[0, 0, 2, 1]]


@pytest.fixture
def photographs(device):
    """A photograph and a noisy copy, from 0 to 255."""
    skimage = pytest.importorskip("skimage")
    pixels = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None].double()
    if device == "cuda":
        pixels = pixels[..., 100:124, 180:220]
    return pixels, (pixels + 12 * torch.randn_like(pixels)).clamp(0, 255)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_ssim_equals_scikit_image(photographs, device, dtype, tolerance):
    expected = pytest.importorskip("skimage.metrics").structural_similarity(
        *(image[0].numpy() for image in photographs),
        data_range=255,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    a, b = (image.to(device, dtype) for image in photographs)
    actual = ht.imaging.ssim(a, b, data_range=255, padding="valid")
    assert actual.item() == pytest.approx(expected, abs=tolerance)


def test_ssim_and_its_gradients_equal_pytorch_msssim(photographs, device):
    pytorch_msssim = pytest.importorskip("pytorch_msssim")
    images = [image / 255 for image in photographs]
    scale = torch.tensor(float(images[0].numel()), dtype=torch.float64)
    actual = value_and_gradients(
        lambda a, b: ht.imaging.ssim(a, b, padding="valid"),
        [image.to(device) for image in images],
        scale.to(device),
    )
    expected = value_and_gradients(lambda a, b: pytorch_msssim.ssim(a, b, 1.0), images, scale)
    assert_all_close(actual, expected, 1e-4)  # Its window is rounded to float32.


def test_ssim_is_the_mean_of_the_map(device):
    inputs = SSIM.small_inputs(dtype=torch.float64)
    actual = value_and_gradients(
        lambda a, b: ht.imaging.ssim(a, b, data_range=0.3), [t.to(device) for t in inputs]
    )
    expected = value_and_gradients(
        lambda a, b: references.ssim_map(a, b, data_range=0.3).mean(), inputs
    )
    assert_all_close(actual, expected, TOLERANCE[torch.float64])


def test_ssim_is_symmetric_and_exactly_one_for_equal_images(device):
    a, b = SSIM.small_inputs(device)
    assert torch.equal(SSIM(a, b).cpu(), SSIM(b, a).cpu())
    assert SSIM(a, a).cpu().unique().tolist() == [1]


@pytest.mark.parametrize("offsets", [(300, 300), (0, 300), (-1000, 250)], ids=str)
def test_ssim_far_from_zero(offsets, device):
    a = torch.tensor(offsets).repeat_interleave(24) + 0.1 * torch.rand(1, 1, 48, 48)
    b = a + 0.02 * torch.randn_like(a)
    actual = ht.imaging.ssim_map(a.to(device), b.to(device)).cpu().double()
    assert_close(actual, ht.imaging.ssim_map(a.double(), b.double()), rtol=0, atol=1e-2)


def test_a_nan_spreads_as_far_as_the_ssim_window(device):
    a, b = ssim_inputs(1, 14, 40, channels=1)
    a[0, 0, 2, 31] = math.nan
    assert torch.equal(SSIM(a.to(device), b.to(device)).cpu().isnan(), SSIM.reference(a, b).isnan())


def test_gradcheck(operator):
    inputs = [tensor.double().requires_grad_() for tensor in operator.inputs(1, 3, 4)]
    assert torch.autograd.gradcheck(operator, inputs)


def test_each_gradient_alone_equals_it_among_all(operator, device):
    inputs = operator.small_inputs(device)
    out, *together = value_and_gradients(operator, inputs, torch.ones_like(operator(*inputs)))
    for index, expected in enumerate(together):
        leaves = [tensor.detach().requires_grad_(i == index) for i, tensor in enumerate(inputs)]
        operator(*leaves).backward(torch.ones_like(out))
        assert torch.equal(leaves[index].grad.cpu(), expected.cpu())


@pytest.mark.compiler
def test_second_derivatives_and_forward_mode(operator):
    inputs = operator.small_inputs(dtype=torch.float64)

    def results(function):
        def of_first(first):
            return function(first, *inputs[1:])

        leaf = inputs[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(of_first(leaf).square().sum(), leaf, create_graph=True)
        (second,) = torch.autograd.grad(gradient.square().sum(), leaf)
        return second, torch.autograd.functional.jvp(of_first, inputs[0], inputs[0].cos())[1]

    ours = results(operator)
    if operator is SLICE:  # grid_sample has no second derivative, but it is linear in the grid.
        tangent = operator(inputs[0].cos(), *inputs[1:])
        assert_all_close(ours[1:], [tangent], TOLERANCE[torch.float64])
        return
    assert_all_close(ours, results(operator.reference), TOLERANCE[torch.float64])


# Layouts, types and repeatability

LAYOUTS = {
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda t: t.mT.contiguous().mT,
    "every_other_column": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "cropped_from_nans": lambda t: F.pad(t, [1, 2, 3, 1], value=math.nan)[..., 3:-1, 1:-2],
    "broadcast_batch": lambda t: t[:1].expand_as(t),
    "broadcast_rows": lambda t: t[..., :1, :].expand_as(t),
    "broadcast_columns": lambda t: t[..., :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_result(operator, layout, device):
    inputs = operator.small_inputs(device)
    upstream = torch.randn(operator(*inputs).shape).to(device)
    *inputs, upstream = map(LAYOUTS[layout], (*inputs, upstream))
    dense = [tensor.contiguous() for tensor in inputs]
    expected = value_and_gradients(operator, dense, upstream.contiguous())
    assert_all_close(value_and_gradients(operator, inputs, upstream), expected, 0)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)], ids=str)
def test_empty_images_have_zero_gradients(operator, shape, device):
    inputs = [tensor.to(device) for tensor in operator.inputs(*shape)]
    out, *gradients = value_and_gradients(operator, inputs)
    assert (out.shape[0], *out.shape[2:]) == shape
    for gradient, tensor in zip(gradients, inputs, strict=True):
        assert torch.equal(gradient.cpu(), torch.zeros(tensor.shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_computed_in_float32(operator, device, dtype):
    inputs = operator.small_inputs(device, dtype)
    upstream = torch.randn(operator(*inputs).shape).to(device, dtype)
    actual = value_and_gradients(operator, inputs, upstream)
    expected = value_and_gradients(operator, [t.float() for t in inputs], upstream.float())
    for ours, wide in zip(actual, expected, strict=True):
        assert_close(ours.cpu(), wide.cpu().to(dtype), rtol=0, atol=0)


def test_ssim_of_large_float16_images_does_not_overflow():
    a, b = (tensor.half() for tensor in ssim_inputs(1, 300, 300))
    assert_close(ht.imaging.ssim(a, b), references.ssim_map(a.float(), b.float()).mean().half())


def test_autocast_gives_float32_and_leaves_float64(operator, device):
    halves = operator.small_inputs(device, torch.float16)
    with torch.autocast(device, torch.float16):
        out = operator(*halves)
        assert operator(*(tensor.double() for tensor in halves)).dtype == torch.float64
    assert_close(out.cpu(), operator(*(t.float() for t in halves)).cpu(), rtol=0, atol=0)


def test_cpu_results_do_not_depend_on_the_threads(operator):
    inputs, threads = operator.inputs(2, 300, 90), torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(value_and_gradients(operator, inputs))
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        assert_all_close(result, results[0], 0)


def test_deterministic_mode_is_accepted(operator, device):
    inputs = operator.small_inputs(device)
    expected = value_and_gradients(operator, inputs)
    with deterministic():
        actual = value_and_gradients(operator, inputs)
    assert_all_close(actual, expected, 0)


# PyTorch's machinery


def test_opcheck(operator):
    inputs = [tensor.requires_grad_() for tensor in operator.small_inputs()]
    overload = getattr(torch.ops.halide_torch, operator.name).default
    assert set(torch.library.opcheck(overload, (*inputs, *operator.scalars)).values()) == {
        "SUCCESS"
    }


def test_compile_with_dynamic_shapes(operator):
    compiled = torch.compile(
        lambda *tensors: operator(*tensors), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for shape in ((2, 6, 7), (4, 13, 11)):
        inputs = operator.inputs(*shape)
        expected = value_and_gradients(operator, inputs)
        assert_all_close(value_and_gradients(compiled, inputs), expected, 0)


def test_inductor_compiles_all_three_modules_in_one_graph(real_device):
    slicer, convolver = ht.nn.BilateralSliceApply(), ht.nn.PixelConv()
    similarity = ht.nn.SSIM(data_range=2.0, padding="valid")

    def loss(grid, guide, image, weights):
        return 1 - similarity(convolver(slicer(grid, guide, image), weights), image)

    inputs = [t.to(real_device) for t in (*slice_inputs(2, 14, 17), conv_inputs(2, 14, 17)[1])]
    actual = value_and_gradients(torch.compile(loss, fullgraph=True), inputs)
    assert_all_close(actual, value_and_gradients(loss, inputs), 1e-6)


@pytest.mark.parametrize("shared_first", [False, True])
def test_vmap_of_values_and_gradients(operator, shared_first, device):
    items = [operator.small_inputs(device) for _ in range(2)]
    stacked = [torch.stack(tensors, dim=1) for tensors in zip(*items, strict=True)]
    in_dims = [1] * len(stacked)
    if shared_first:
        items[1][0] = stacked[0] = items[0][0]
        in_dims[0] = None

    def with_gradients(*tensors):
        out, pull_back = torch.func.vjp(operator, *tensors)
        return out, *pull_back(out)

    actual = torch.vmap(with_gradients, tuple(in_dims))(*stacked)
    for index, item in enumerate(items):
        assert_all_close([tensor[index] for tensor in actual], with_gradients(*item), 0)


def test_meta_and_fake_tensors(operator):
    inputs = operator.small_inputs()
    real = operator(*inputs)
    with FakeTensorMode() as mode:
        fake = operator(*map(mode.from_tensor, inputs))
    for out in (fake, operator(*(tensor.to("meta") for tensor in inputs))):
        assert (out.shape, out.stride(), out.dtype) == (real.shape, real.stride(), real.dtype)


def test_modules_equal_their_functions():
    for module, operator in ((ht.nn.BilateralSliceApply(), SLICE), (ht.nn.PixelConv(), CONV)):
        inputs = operator.small_inputs()
        assert torch.equal(module(*inputs), operator(*inputs))
    a, b = ssim_inputs(1, 12, 13)
    module = ht.nn.SSIM(data_range=2.0, padding="valid")
    assert torch.equal(module(a, b), ht.imaging.ssim(a, b, data_range=2.0, padding="valid"))
    assert repr(module) == "SSIM(data_range=2.0, padding='valid')"


# Errors

GRID, GUIDE, IMAGE = (1, 12, 2, 3, 4), (1, 5, 6), (1, 3, 5, 6)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        (SLICE, [(1, 9, 2, 3, 4), GUIDE, IMAGE], "'grid'.*dimension 1 is 9, not 12"),
        (SLICE, [(1, 12, 0, 3, 4), GUIDE, IMAGE], "'grid'.*D is 0"),
        (SLICE, [(1, 12, 2, 3, 0), GUIDE, IMAGE], "'grid'.*GW is 0"),
        (SLICE, [GRID[1:], GUIDE, IMAGE], "'grid'.*got 4 dimensions"),
        (SLICE, [GRID, (1, 1, 5, 6), IMAGE], "'guide'.*got 4 dimensions"),
        (SLICE, [GRID, (2, 5, 6), IMAGE], "N is 1 in 'grid' and 2 in 'guide'"),
        (SLICE, [GRID, GUIDE, (1, 4, 5, 6)], "'image'.*dimension 1 is 4, not 3"),
        (SLICE, [GRID, GUIDE, (1, 3, 5, 7)], "W is 6 in 'guide' and 7 in 'image'"),
        (CONV, [IMAGE, (1, 0, 5, 6)], "'weights'.*K is 0"),
        (CONV, [IMAGE, (1, 4, 5, 6)], "'weights'.*odd k.*K is 4"),
        (CONV, [IMAGE, (1, 10, 5, 6)], "'weights'.*K is 10"),
        (CONV, [IMAGE, (1, 9, 4, 6)], "H is 5 in 'image' and 4 in 'weights'"),
        (CONV, [IMAGE, (9, 5, 6)], "'weights'.*got 3 dimensions"),
        (SSIM, [IMAGE, (1, 1, 5, 6)], "C is 3 in 'a' and 1 in 'b'"),
        (SSIM, [(5, 6), (5, 6)], "'a'.*got 2 dimensions"),
    ],
)
def test_wrong_shapes_name_the_dimension(operator, shapes, message, place):
    with pytest.raises(RuntimeError, match=f"{operator.name}: .*{message}"):
        operator(*(torch.ones(shape, device=place) for shape in shapes))


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        (SLICE, [(1, 12, 2, 0, 4), GUIDE, IMAGE], "grid is accessed at"),
        (CONV, [IMAGE, (1, 4, 5, 6)], "dimension K of weights"),
        (CONV, [IMAGE, (1, 8, 5, 6)], "dimension K of weights"),
    ],
)
def test_the_kernels_check_shapes_themselves(operator, shapes, message, device):
    overload = getattr(torch.ops.halide_torch, operator.name).default
    with pytest.raises(RuntimeError, match=message):
        overload(*(torch.ones(shape, device=device) for shape in shapes))


def test_integer_images_and_other_objects_are_rejected(operator):
    *others, last = operator.small_inputs()
    with pytest.raises(RuntimeError, match=r"torch\.uint8"):
        operator(*others, last.to(torch.uint8))
    with pytest.raises(TypeError, match="to be a tensor, got ndarray"):
        operator(*others, last.numpy())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"padding": "reflect"}, ValueError, "'same' or 'valid', got 'reflect'"),
        ({"data_range": 0}, ValueError, "'data_range' to be positive"),
        ({"data_range": math.nan}, ValueError, "'data_range' to be positive"),
        ({"data_range": torch.tensor(1.0)}, TypeError, "'data_range' to be a number, got Tensor"),
    ],
)
def test_wrong_ssim_options(options, error, message):
    with pytest.raises(error, match=message):
        ht.imaging.ssim(*SSIM.small_inputs(), **options)
    with pytest.raises(error, match=message):
        ht.nn.SSIM(**options)


def test_valid_ssim_needs_one_whole_window():
    a, b = ssim_inputs(1, 11, 11, channels=1)
    assert_close(ht.imaging.ssim(a, b, padding="valid"), references.ssim_map(a, b)[0, 0, 5, 5])
    with pytest.raises(RuntimeError, match="W is 10"):
        ht.imaging.ssim(a[..., 1:], b[..., 1:], padding="valid")


# The example


def test_the_enhancer_learns_and_saves_its_picture(tmp_path, monkeypatch, capsys):
    enhance = pytest.importorskip("examples.enhance", exc_type=ModuleNotFoundError)
    picture = tmp_path / "enhanced.png"
    monkeypatch.setattr("sys.argv", ["enhance", "--steps", "60", "--output", str(picture)])
    enhance.main()
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"SSIM (\S+)", printed))
    assert before < 0.5 and after > 0.8
    assert "one step with plain PyTorch" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")
