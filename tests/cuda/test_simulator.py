"""The simulator catches what it claims to, on PTX written by hand."""

import ctypes
from collections.abc import Sequence

import pytest
import torch

from tests.simulator import control

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]

SUCCESS, INVALID_VALUE, INVALID_PTX, INVALID_HANDLE = 0, 1, 218, 400
FORBIDDEN_IN_CAPTURE, CAPTURE_INVALIDATED = 900, 901
KERNEL = """
.version 6.0
.target sm_70
.address_size 64
.visible .entry kernel(.param .u64 address) {
  .reg .b32 %r<4>;
  .reg .b64 %rd<2>;
  .reg .pred %p<1>;
  ld.param.b64 %rd0, [address];
  BODY
  ret;
}
"""
INCREMENT = "ld.global.b32 %r0, [%rd0]; add.s32 %r0, %r0, 1; st.global.b32 [%rd0], %r0;"
ADD_ATOMICALLY = "atom.global.add.u32 %r0, [%rd0], 1;"


def load(body: str) -> tuple[int, ctypes.c_void_p]:
    driver, module, kernel = control.library(), ctypes.c_void_p(), ctypes.c_void_p()
    text = KERNEL.replace("BODY", body).encode()
    status = driver.cuModuleLoadDataEx(ctypes.byref(module), text, 0, None, None)
    return status or driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"kernel"), kernel


def launch(
    body: str,
    tensor: torch.Tensor,
    stream: torch.cuda.Stream | None = None,
    grid: Sequence[int] = (1, 1, 1),
    threads: int = 1,
    shared: int = 0,
) -> int:
    status, kernel = load(body)
    assert status == SUCCESS
    address = ctypes.c_uint64(tensor.data_ptr())
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    handle = ctypes.c_void_p((stream or torch.cuda.current_stream()).cuda_stream)
    shape = (*grid, threads, 1, 1, shared)
    return control.library().cuLaunchKernel(kernel, *shape, handle, arguments, None)


@pytest.fixture
def counter() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, device="cuda")


@pytest.mark.usefixtures("counter")
@pytest.mark.parametrize(
    "instruction",
    [
        "brev.b32 %r0, %r1;",
        "add.sat.s32 %r0, %r1, 1;",
        "add.bf16 %r0, %r1, %r1;",
        "mov.u32 %r0, %clock;",
    ],
)
def test_what_it_does_not_know_is_refused(instruction: str) -> None:
    assert load(instruction)[0] == INVALID_PTX


@pytest.mark.parametrize(
    ("body", "bits"),
    [
        ("mul.hi.s32 %r0, -3, 1073741824;", 0xFFFFFFFF),
        ("shr.s32 %r0, -8, 40;", 0xFFFFFFFF),
        ("shl.b32 %r0, 1, 32;", 0),
        ("bfe.s32 %r0, 0xE0, 4, 4;", 0xFFFFFFFE),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741;", 0xFF774411),
        ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0;", 6),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000;", 0x7FFFFFFF),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("add.rp.f32 %r0, 0f3F800000, 0f00800000;", 0x3F800001),
        ("add.f32 %r0, 0f00000001, 0f00000001;", 2),
        ("add.ftz.f32 %r0, 0f00000001, 0f00000001;", 0),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("add.f16x2 %r0, 0x3C004000, 0x3C004000;", 0x40004400),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 2, %p0;", 2),
    ],
)
def test_corners_of_the_instruction_set(body: str, bits: int, counter: torch.Tensor) -> None:
    launch(f"{body} st.global.b32 [%rd0], %r0;", counter)
    assert counter.item() & 0xFFFFFFFF == bits


@pytest.mark.usefixtures("exact_allocations")
@pytest.mark.parametrize(
    ("body", "device", "fault"),
    [
        ("ld.global.v2.b32 {%r0, %r1}, [%rd0+4];", "cuda:0", "misaligned"),
        ("ld.global.b32 %r0, [%rd0+16];", "cuda:0", "out-of-bounds"),
        ("st.global.b32 [%rd0+-4], %r0;", "cuda:0", "out-of-bounds"),
        ("st.shared.b32 [0], %r0;", "cuda:0", "out-of-bounds"),
        ("trap;", "cuda:0", "trapped"),
        (INCREMENT, "cuda:1", "foreign"),
        (INCREMENT, "cpu", "foreign"),
    ],
)
def test_a_fault_surfaces_at_the_next_wait(body: str, device: str, fault: str) -> None:
    torch.cuda.synchronize()  # Makes a context current.
    tensor = torch.zeros(4, device=device)
    assert launch(body, tensor) == SUCCESS
    with pytest.raises(RuntimeError, match=fault):
        torch.cuda.synchronize()


def test_traffic_is_counted(counter: torch.Tensor) -> None:
    with control.record() as recording:
        launch(f"{ADD_ATOMICALLY} ld.global.b32 %r1, [%rd0];", counter, grid=(3, 1, 1), threads=5)
        torch.cuda.synchronize()
    (counted,) = recording.launches
    assert (counted.bytes_loaded, counted.bytes_stored, recording.bytes_moved) == (120, 60, 180)


def test_threads_take_their_turns_in_each_order(counter: torch.Tensor) -> None:
    last = []
    for order in control.THREAD_ORDERS:
        with control.thread_order(order):
            swap = "ld.global.b32 %r1, [%rd0]; atom.global.cas.b32 %r1, [%rd0], %r1, %r0;"
            launch(f"mov.u32 %r0, %tid.x; {swap}", counter, threads=100)
        last.append(counter.item())
    assert last[:2] == [99, 0] and 0 < last[2] < 99


PUT = "mov.u32 %r0, %tid.x; shl.b32 %r1, %r0, 2; st.shared.b32 [%r1], %r0; xor.b32 %r2, %r1, 4;"
GET = "ld.shared.b32 %r3, [%r2]; atom.global.add.u32 %r0, [%rd0], %r3;"


@pytest.mark.parametrize("order", control.THREAD_ORDERS)
def test_a_missing_barrier_is_caught(order: str, counter: torch.Tensor) -> None:
    with control.thread_order(order):
        launch(f"{PUT} bar.sync 0; {GET}", counter, threads=4, shared=16)
        assert counter.item() == 6
        launch(f"{PUT} {GET}", counter, threads=4, shared=16)
    with pytest.raises(RuntimeError, match="missing barrier"):
        torch.cuda.synchronize()


def test_threads_may_share_a_place_only_to_store_the_same(counter: torch.Tensor) -> None:
    store = "mov.u32 %r1, 0; mov.u32 %r0, {}; st.shared.b32 [%r1], %r0;"
    launch(store.format(7), counter, threads=4, shared=16)
    torch.cuda.synchronize()
    launch(store.format("%tid.x"), counter, threads=4, shared=16)
    with pytest.raises(RuntimeError, match="missing barrier"):
        torch.cuda.synchronize()


SWAP = "mov.u32 %r0, %tid.x; shfl.sync.bfly.b32 %r1|%p0, %r0, 1, 31, {};"
FIRST_TWO = "mov.u32 %r2, %tid.x; setp.lt.u32 %p0, %r2, 2;"


def test_shuffles_exchange_values(counter: torch.Tensor) -> None:
    weigh = "mul.lo.s32 %r1, %r1, %r0; atom.global.add.u32 %r0, [%rd0], %r1;"
    launch(f"{SWAP.format(-1)} {weigh}", counter, threads=64)
    assert counter.item() == sum(lane * (lane ^ 1) for lane in range(64))


@pytest.mark.parametrize(
    ("body", "blocks", "fault"),
    [
        (SWAP.format(-1), 1, "names a lane that is absent"),
        (f"{FIRST_TWO} @%p0 ret; {SWAP.format(15)}", 1, "names a lane that is absent"),
        (SWAP.format(7), 1, "leaves out a lane"),
        (f"{FIRST_TWO} @%p0 bar.sync 0; @!%p0 bar.sync 0;", 1, "do not reach the same barriers"),
        (f"{FIRST_TWO} @%p0 bar.sync 0;", 1, "do not reach the same barriers"),
        (INCREMENT, 1, "racing global"),
        (
            f"mov.u32 %r2, %tid.x; setp.ne.u32 %p0, %r2, 0; @%p0 ret; {INCREMENT}",
            2,
            "racing global",
        ),
    ],
    ids=["short warp", "exited", "narrow mask", "two barriers", "skipped", "threads", "blocks"],
)
def test_threads_that_do_not_work_together_are_caught(
    body: str, blocks: int, fault: str, counter: torch.Tensor
) -> None:
    launch(body, counter, grid=(blocks, 1, 1), threads=4)
    with pytest.raises(RuntimeError, match=fault):
        torch.cuda.synchronize()


@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 65536, 1), (1, 1, 65536)], ids=str)
def test_a_grid_out_of_range_is_refused(grid: Sequence[int], counter: torch.Tensor) -> None:
    assert launch(INCREMENT, counter, grid=grid) == INVALID_VALUE


def test_a_stream_of_another_context_is_refused(counter: torch.Tensor) -> None:
    assert launch(INCREMENT, counter, torch.cuda.Stream(1)) == INVALID_HANDLE


def test_work_runs_only_when_its_stream_is_waited_for(counter: torch.Tensor) -> None:
    stream = torch.cuda.Stream()
    launch(INCREMENT, counter, stream)
    first_is_done = stream.record_event()
    launch(INCREMENT, counter, stream)
    assert counter.item() == 0
    torch.cuda.current_stream().wait_event(first_is_done)
    assert counter.item() == 1
    stream.synchronize()
    assert counter.item() == 2


def test_a_launch_on_another_stream_is_left_out_of_a_graph(counter: torch.Tensor) -> None:
    outsider, graph = torch.zeros_like(counter), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(INCREMENT, counter)
        launch(INCREMENT, outsider, torch.cuda.default_stream())
    for _ in range(3):
        graph.replay()
    assert (counter.item(), outsider.item()) == (3, 1)


@pytest.mark.parametrize("call", ["cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMalloc"])
def test_waiting_or_allocating_spoils_a_capture(call: str) -> None:
    runtime, stream = control.library(), ctypes.c_void_p(torch.cuda.Stream().cuda_stream)
    result = ctypes.byref(ctypes.c_void_p())
    arguments = (result, ctypes.c_size_t(512)) if call == "cudaMalloc" else (stream,)
    assert runtime.cudaStreamBeginCapture(stream, 0) == SUCCESS
    statuses = getattr(runtime, call)(*arguments), runtime.cudaStreamEndCapture(stream, result)
    runtime.cudaGetLastError()  # Or torch would report it later.
    assert statuses == (FORBIDDEN_IN_CAPTURE, CAPTURE_INVALIDATED)
