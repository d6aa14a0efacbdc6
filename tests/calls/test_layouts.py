"""Large channels-last and transposed inputs get kernels of their own."""

import pytest
import torch

from halide_torch._runtime.execute import launch

from .operators import assert_same, blur_reference, blur_with, leaves

pytestmark = pytest.mark.compiler
LAST = torch.channels_last


@pytest.mark.parametrize(
    "arrange", [lambda t: t.contiguous(memory_format=LAST), lambda t: t.mT], ids=["last", "mT"]
)
@pytest.mark.parametrize("channels", [3, 32])
def test_no_input_is_copied(arrange, channels, monkeypatch):
    monkeypatch.delattr(launch, "_dense_copy")
    blur, image = blur_with(), arrange(*leaves("cpu", (2, channels, 61, 47)))
    assert_same(blur, blur_reference, image)
    assert blur(image).is_contiguous()


@pytest.mark.parametrize("size", [4, 64])
def test_the_result_can_follow_its_input(size, device):
    blur = blur_with(memory_format=torch.preserve_format)
    (image,) = leaves(device, (2, 3, size, size), dtype=torch.float32)
    last = image.contiguous(memory_format=LAST)
    for given in (last, image, last):
        assert_same(blur, blur_reference, given)
        assert blur(given).stride() == blur(given.to("meta")).stride() == given.stride()
    torch.library.opcheck(blur.op, (last.detach().requires_grad_(),))


def test_rows_with_gaps_are_not_taken_for_packed_ones():
    blur = blur_with(memory_format=torch.preserve_format)
    (wide,) = leaves("cpu", (2, 64, 64, 4))
    for image in (wide[..., :3].contiguous(), wide[..., :3]):
        assert_same(blur, blur_reference, image.permute(0, 3, 1, 2))
