"""Kernels run in torch's context, on its current stream, on the tensors' own memory."""

import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import halide_torch as ht
from tests import simulator
from tests.cuda.cases import IMAGING, MULADD, POINTWISE, Case, every_case, over
from tests.cuda.processes import in_new_process
from tests.simulator import control

pytestmark = pytest.mark.cuda

# Calls that only look something up, or launch. The rest copy, allocate, wait or make a context.
HARMLESS_CALLS = {
    *("cudaGetDevice", "cudaSetDevice", "cuDevicePrimaryCtxGetState", "cudaStreamIsCapturing"),
    *("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuModuleGetFunction", "cuLaunchKernel"),
}


def hold_up_current_stream() -> None:
    """The simulator needs no help: it leaves work queued until something waits for it."""
    if not simulator.is_active():
        torch.cuda._sleep(200_000_000)


@every_case
def test_waits_for_a_slow_producer_on_a_side_stream(case: Case) -> None:
    inputs, produced = case.inputs("cuda"), case.inputs("cuda", seed=1)
    case.run(inputs)  # Loading a kernel may synchronize, which would hide the race.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_current_stream()
        for tensor, source in zip(inputs, produced, strict=True):
            tensor.detach().copy_(source.detach())
        case.verify(produced, case.run(inputs))


def test_a_consumer_on_another_stream_can_wait_for_an_event() -> None:
    a, b = torch.randn(2, 1000, device="cuda")
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        hold_up_current_stream()
        total = ht.add(a, b)
    consumer.wait_event(producer.record_event())
    with torch.cuda.stream(consumer):
        torch.testing.assert_close(ht.mul(total, b), (a + b) * b)


@every_case
def test_inputs_with_a_storage_offset(case: Case) -> None:
    def offset(tensor: torch.Tensor) -> torch.Tensor:
        padded = torch.cat([tensor.new_zeros(3), tensor.detach().flatten()])
        return padded[3:].view(tensor.shape).requires_grad_()

    case.check([offset(tensor) for tensor in case.inputs("cuda")])


def test_an_output_with_a_storage_offset_leaves_its_neighbours_alone() -> None:
    a, b = torch.randn(2, 10, device="cuda")
    whole = torch.zeros(16, device="cuda")
    ht.add(a, b, out=whole[3:13])
    assert torch.equal(whole, torch.nn.functional.pad(a + b, (3, 3)))


def test_a_thread_that_has_never_used_cuda() -> None:
    a, b, out = torch.randn(3, 1000, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ht.add, a, b, out=out).result()
    assert torch.equal(out, a + b)


def test_a_0d_cpu_tensor_mixes_with_cuda_tensors() -> None:
    image = torch.randn(4, 5, device="cuda", requires_grad=True)
    scale, shift = (torch.tensor(value, requires_grad=True) for value in (1.5, -2.0))
    inputs = (scale, image, shift)
    result, expected = ht.muladd(*inputs), scale * image + shift
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        torch.autograd.grad(result.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
    )


def test_any_other_cpu_tensor_is_refused() -> None:
    with pytest.raises(RuntimeError, match="device"):
        ht.add(torch.ones(3, device="cuda"), torch.ones(3))


def test_tensors_on_two_gpus_are_refused(second_device: torch.device) -> None:
    with pytest.raises(RuntimeError, match="device"):
        ht.add(torch.ones(3, device="cuda:0"), torch.ones(3, device=second_device))


@pytest.mark.simulator
@every_case
@pytest.mark.parametrize("index", [0, 1])
def test_every_launch_is_on_the_current_stream_of_the_inputs_device(case: Case, index: int) -> None:
    streams = [torch.cuda.Stream(0), torch.cuda.Stream(1)]
    # The second block makes the other device current.
    with torch.cuda.stream(streams[index]), torch.cuda.stream(streams[1 - index]):
        inputs = case.inputs(f"cuda:{index}")
        depth = control.context_depth()
        with control.record() as recording:
            case.run(inputs)
        assert (torch.cuda.current_device(), control.context_depth()) == (1 - index, depth)

    places = {(each.device, each.in_primary_context, each.stream) for each in recording.launches}
    assert places == {(index, True, streams[index].cuda_stream)}
    assert control.calls()["cuCtxCreate_v2"] == 0


@pytest.mark.simulator
@over([MULADD, *IMAGING])
def test_the_backward_launches_from_autograds_thread_on_the_forwards_stream(case: Case) -> None:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        loss = case.function(*case.inputs("cuda")).sum()
    with control.record() as recording:
        loss.backward()
    assert {launch.stream for launch in recording.launches} == {stream.cuda_stream}
    assert threading.get_native_id() not in {launch.thread for launch in recording.launches}


@pytest.mark.simulator
def test_the_kernel_gets_the_tensors_own_pointers() -> None:
    a, b, c = (torch.randn(6, 20, device="cuda")[1:, start::2][:, :8] for start in (1, 2, 3))
    with control.record() as recording:
        out = ht.muladd(a, b, c)
    (launch,) = recording.launches
    assert {tensor.data_ptr() for tensor in (a, b, c, out)} <= set(launch.arguments)


@pytest.mark.simulator
@over([*POINTWISE, *IMAGING])
def test_a_call_neither_copies_nor_waits(case: Case) -> None:
    inputs = case.inputs("cuda")
    case.function(*inputs)  # Loads the kernel and fills torch's cache.
    with control.record() as recording:
        case.function(*inputs)
    assert recording.launches
    assert set(recording.calls) <= HARMLESS_CALLS


def add_a_gigabyte_with_no_room_on_the_host() -> None:
    tensor = torch.empty(1 << 28, device="cuda")
    ht.add(tensor, tensor)  # Leaves a block for the output in torch's cache.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (64 << 20), resource.RLIM_INFINITY))
    with control.record() as recording:
        ht.add(tensor, tensor)  # Nothing waits for these, so they never run.
    assert recording.launches


@pytest.mark.simulator
def test_no_host_memory_of_a_tensors_size_is_allocated() -> None:
    in_new_process(add_a_gigabyte_with_no_room_on_the_host)
