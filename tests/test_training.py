"""Autocast, checkpointing, hooks, modes, the profiler, pickling and threads."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import halide_torch as ht

from .modes import deterministic
from .operations import EVERY_ROUTE, FUNCTIONS, OPS, each, gradients
from .processes import run


def after_linear(function):
    return lambda first, *rest: function(first @ first, *rest)


@each(FUNCTIONS | OPS)
def test_autocast(operation, device):
    operands = operation.operands(4, 4, dtype=torch.float32, device=device)
    ours, eager = (torch.autocast(device, torch.bfloat16)(after_linear(f)) for f in operation[:2])
    results = gradients(ours, operands)
    assert_close(results, gradients(eager, operands))
    assert {gradient.dtype for gradient in results[1:]} == {torch.float32}


@each(EVERY_ROUTE)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpoint(operation, reentrant, autocast, device):
    def leaf_gradients(function):
        torch.default_generator.manual_seed(0)
        leaves = operation.operands(4, 4, dtype=torch.float32, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            result = checkpoint(
                after_linear(function), *leaves, use_reentrant=reentrant, preserve_rng_state=False
            )
        result.sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_close(leaf_gradients(operation.ours), leaf_gradients(operation.eager))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_frees_the_intermediates(reentrant):
    def live_intermediates(wrap):
        storages = []

        def chain(x):
            for _ in range(10):
                x = ht.muladd(x, x, 0.1)
                storages.append(
                    torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
                )
            return x

        result = wrap(chain, torch.rand(100, requires_grad=True))
        assert result.requires_grad
        return sum(not storage.expired() for storage in storages)

    assert live_intermediates(lambda f, x: f(x)) == 10
    assert live_intermediates(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)) == 1


@each(EVERY_ROUTE)
def test_saved_tensor_hooks(operation, device):
    operands = operation.operands(5, device=device)
    expected = gradients(operation.eager, operands)
    with torch.autograd.graph.save_on_cpu():
        assert_close(gradients(operation.ours, operands), expected)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t * 2, lambda t: t):
        assert_close(gradients(operation.ours, operands), gradients(operation.eager, operands))


@each(EVERY_ROUTE)
def test_inference_mode(operation, device):
    operands = operation.operands(5, device=device, requires_grad=True)
    with torch.inference_mode():
        result = operation.ours(*operands)
        assert result.is_inference()
        assert_close(ht.add(result, 1, out=result), operation.eager(*operands) + 1)
    with pytest.raises(RuntimeError, match="inference"):
        ht.add(result, 1, out=result)


@each(EVERY_ROUTE)
def test_deterministic_mode(operation, device):
    operands = operation.operands(37, device=device)
    with deterministic():
        assert_close(gradients(operation.ours, operands), gradients(operation.eager, operands))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_anomaly_detection_names_the_operator():
    a = torch.ones(3, requires_grad=True)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"MuladdBackward.*nan"):
        ht.muladd(a, torch.full((3,), torch.nan), 1.0).sum().backward()


def test_the_profiler_shows_the_name():
    x = torch.randn(3)
    with torch.profiler.profile() as profile:
        ht.add(x, x)
        ht.muladd(x.clone().requires_grad_(), x, x)
    assert {"halide_torch::add", "halide_torch::muladd"} <= {
        event.name for event in profile.events()
    }


@pytest.mark.parametrize("gradient", [None, "manual", "derived"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_modules_pickle_and_copy(gradient, duplicate):
    add, muladd = duplicate([ht.nn.Add(gradient), ht.nn.MulAdd(gradient)])
    a, b = torch.randn(2, 5)
    assert (add.gradient, muladd.gradient) == (gradient, gradient)
    assert_close(muladd(add(a, 1), b, 2.0), (a + 1) * b + 2)


def test_python_threads(device):
    cases = [torch.randn(2, 70001).to(device) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: ht.mul(*x), cases)), [a * b for a, b in cases])


@pytest.mark.parametrize("out", [False, True], ids=["fast path", "Python kernel"])
def test_kernels_release_the_gil(out):
    """With no forced switches, this thread can see half an output only if the kernel let go."""
    x, result = torch.ones(2**24), torch.zeros(2**24)
    ht.add(x, x)
    inside, seen = [False], False
    first, last = result.numpy()[:1], result.numpy()[-1:]

    def work():
        for _ in range(20):
            result.zero_()
            inside[0] = True
            ht.add(x, x, out=result if out else None)
            inside[0] = False

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        while worker.is_alive():
            seen |= inside[0] and (not out or bool(first[0] != last[0]))
            worker.join(0.0005)
    finally:
        sys.setswitchinterval(interval)
    assert seen


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_kernels_run_on_torchs_threads():
    script = """
        import os, torch, halide_torch as ht
        def threads_after_a_call(count):
            torch.set_num_threads(count)
            before = len(os.listdir("/proc/self/task"))
            ht.add(x, x)
            return len(os.listdir("/proc/self/task")) - before
        x = torch.empty(2**22)
        assert threads_after_a_call(1) == 0
        assert threads_after_a_call(3) == 2
        before = len(os.listdir("/proc/self/task"))
        x + x
        assert len(os.listdir("/proc/self/task")) == before
    """
    run(script)


def scaled(samples):
    return ht.muladd(torch.stack(samples), 2, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_dataloader_workers(context):
    data = torch.randn(4, 2**17)
    ht.add(data, data)
    loader = torch.utils.data.DataLoader(
        data,
        batch_size=2,
        num_workers=1,
        collate_fn=scaled,
        multiprocessing_context=context,
        timeout=120,
    )
    assert_close(torch.cat(list(loader)), data * 2 + 1)


@pytest.mark.cuda
def test_pinned_memory():
    x = torch.randn(2, 37).pin_memory()
    assert_close(ht.mul(*x), x[0] * x[1])
    assert_close(ht.mul(*x.to("cuda", non_blocking=True)).cpu(), x[0] * x[1])


@pytest.mark.cuda
def test_data_parallel():
    operands = list(torch.randn(3, 4, 5).to("cuda"))
    parallel = torch.nn.DataParallel(ht.nn.MulAdd("manual"))
    assert_close(gradients(parallel, operands), gradients(lambda a, b, c: a * b + c, operands))
