"""Bad input raises a clear error and changes nothing."""

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad

import halide_torch as ht

from .operations import ops
from .processes import run

BAD_CALLS = {
    "shapes": (
        lambda new: ht.add(new(2, 3), new(4)),
        r"add: expected 'b' to broadcast with 'a' of shape \[2, 3\], got shape \[4\]",
    ),
    "third shape": (
        lambda new: ht.muladd(new(3), new(1), new(2)),
        r"muladd: expected 'c' to broad",
    ),
    "integers": (
        lambda new: ht.mul(new(3).long(), new(3).int()),
        "mul: expected a result in float16, .*'a' is torch.int64, 'b' is torch.int32",
    ),
    "integer and number": (lambda new: ht.add(new(3).long(), 1), "add: .*'a' is torch.int64"),
    "bools": (lambda new: ht.add(new(3).bool(), new(3).bool()), "add: .*torch.bool"),
    "complex": (lambda new: ht.add(new(3), new(3).cfloat()), "add: .*'b' is torch.complex64"),
    "out shape": (
        lambda new: ht.add(new(3), new(3), out=new(4)),
        r"add: expected 'out' to have shape \[3\], got \[4\]",
    ),
    "out dtype": (
        lambda new: ops.add_out(new(3), new(3), new(3).double()),
        "add: expected 'out' to have dtype torch.float32, got torch.float64",
    ),
    "out expanded": (lambda new: ht.add(new(3), 1, out=new(1).expand(3)), "add: .*'out'.*its own"),
}


@pytest.mark.parametrize(("call", "message"), BAD_CALLS.values(), ids=BAD_CALLS.keys())
def test_real_meta_and_fake_tensors_raise_alike(call, message, device):
    with pytest.raises(RuntimeError, match=message):
        call(lambda *shape: torch.randn(shape).to(device))
    with pytest.raises(RuntimeError, match=message):
        call(lambda *shape: torch.empty(shape, device="meta"))
    with FakeTensorMode(), pytest.raises(RuntimeError, match=message):
        call(lambda *shape: torch.empty(shape))
    x = torch.randn(3).to(device)
    torch.testing.assert_close(ht.add(x, x), x + x)


def test_python_types():
    x = torch.randn(3)
    for bad in ("1", None, [1.0], 1j):
        with pytest.raises(TypeError, match=f"add: expected 'b' .* got {type(bad).__name__}"):
            ht.add(x, bad)
    with pytest.raises(TypeError, match="muladd: expected at least one tensor"):
        ht.muladd(1, 2, 3)
    with pytest.raises(TypeError, match="mul: expected 'out' to be a tensor, got list"):
        ht.mul(x, x, out=[])
    with pytest.raises(ValueError, match=r"Add: expected gradient .* got 'auto'"):
        ht.nn.Add(gradient="auto")


def test_mixed_devices(device):
    other = "meta" if device == "cpu" else "cpu"
    x, y = torch.zeros(3, device=device), torch.zeros(3, device=other)
    with pytest.raises(RuntimeError, match=f"add: .*'a' is on {device}.* and 'b' is on {other}"):
        ht.add(x, y)
    with pytest.raises(RuntimeError, match=f"add: expected 'out' to have device .* got {other}"):
        ht.add(x, x, out=y)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("add", [ht.add, ops.add.default])
@pytest.mark.parametrize(
    ("convert", "name"),
    [
        (torch.Tensor.to_sparse, "sparse_coo"),
        (torch.Tensor.to_sparse_csr, "sparse_csr"),
        (torch.Tensor.to_mkldnn, "mkldnn"),
        (lambda x: torch.nested.nested_tensor(list(x)), "nested"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "jagged"),
    ],
)
def test_layouts_without_a_kernel(convert, name, add, mode):
    x = convert(torch.randn(2, 3))
    with mode(), pytest.raises(NotImplementedError, match=f"add: expected dense.*'a' is .*{name}"):
        add(x, x)


@pytest.mark.parametrize("name", ["xpu", "mps"])
def test_devices_without_a_kernel(name):
    x = FakeTensor(FakeTensorMode(), torch.empty(3, device="meta"), torch.device(name, 0))
    with pytest.raises(
        NotImplementedError, match=f"CPU or on NVIDIA CUDA.*'a' is a tensor on {name}"
    ):
        ht.add(x, x)


@pytest.mark.cuda
def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    x = torch.zeros(3, device="cuda")
    with pytest.raises(NotImplementedError, match="'a' is a ROCm tensor"):
        ht.add(x, x.double())


def test_partial_overlap_leaves_out_untouched(device):
    x = torch.randn(4, 4).to(device)
    before, flat = x.clone(), x.view(-1)
    for source, out in ((flat[:-1], flat[1:]), (x.t(), x), (x[0], x)):
        with pytest.raises(
            RuntimeError, match=r"add: expected 'out' to be 'a' itself.*partly overlap"
        ):
            ht.add(source, torch.ones_like(out), out=out)
    assert torch.equal(x, before)


def test_out_where_a_derivative_is_needed(device):
    x, leaf = torch.randn(3).to(device), torch.randn(3).to(device).requires_grad_()
    out = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match=r"mul: out= .* 'b' requires grad"):
        ht.mul(x, leaf, out=out)
    with pytest.raises(RuntimeError, match="'out' requires grad"):
        ht.mul(x, x, out=leaf)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="'a' has a tangent"):
        ht.mul(forward_ad.make_dual(x, x), x, out=out)
    assert not out.any()
    with torch.no_grad():
        torch.testing.assert_close(ht.mul(x, leaf, out=out), x * leaf)


def test_a_tensor_whose_storage_was_freed(device):
    x = torch.randn(1000).to(device)
    ht.add(x, x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="add: expected 4000 bytes of storage for 'a'"):
        ht.add(x, x)


def test_a_result_too_large_for_memory():
    x = torch.zeros(1).expand(2**24, 2**24)
    ht.add(x[0, :1], x[0, :1])
    with pytest.raises(RuntimeError, match="memory"):
        ht.add(x, x)


def test_an_older_torch_is_named():
    script = """
        import torch
        torch.__version__ = "2.9.1"
        try:
            import halide_torch
        except ImportError as error:
            print(error)
    """
    assert "needs torch 2.10 or newer" in run(script)
