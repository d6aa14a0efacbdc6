"""Builds end: within their limits, once for each kernel, and leaving nothing behind."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import halide_torch as ht
from halide_torch._compiler.build.cache import Cache, digest

from ...processes import run, start
from ...zoo import hl, unary, x

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALIDE_TORCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_time_limit(monkeypatch, cache):
    def endless(a, out):
        time.sleep(1000)

    monkeypatch.setenv("HALIDE_TORCH_BUILD_SECONDS", "0.3")
    with pytest.raises(ht.BuildError, match=r"endless.*0\.3 s.*RDom.*HALIDE_TORCH_BUILD_SECONDS"):
        unary(endless)(torch.ones(1))
    assert not list(cache.glob("building-*"))


def test_the_memory_limit(monkeypatch):
    def greedy(a, out):
        held = b"x" * 900_000_000
        time.sleep(len(held))

    monkeypatch.setenv("HALIDE_TORCH_BUILD_MEGABYTES", "500")
    with pytest.raises(ht.BuildError, match=r"greedy.*500 MB.*HALIDE_TORCH_BUILD_MEGABYTES"):
        unary(greedy)(torch.ones(1))


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("HALIDE_TORCH_BUILD_SECONDS", "soon")
    with pytest.raises(ht.BuildError, match="BUILD_SECONDS must be a positive number, got 'soon'"):
        unary(doubled)(torch.ones(1))


def doubled(a, out):
    out[x] = a[x] * 2


def test_torch_inside_generate(monkeypatch):
    def curve(a, out):
        table = torch.linspace(0, 1, 65536).pow(2.0).numpy()
        out[x] = hl.Buffer(table)[hl.clamp(hl.i32(a[x] * 65535), 0, 65535)]

    monkeypatch.setenv("HALIDE_TORCH_BUILD_SECONDS", "60")
    torch.rand(1000, 1000).exp().sum()  # Starts torch's threads, which a fork does not copy.
    assert unary(curve)(torch.ones(1)).item() == 1


def test_threads_build_an_entry_once(cache):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        return len(builds)

    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: Cache(cache).get("entry", build), range(4)))
    assert [entry.facts for entry in entries] == [1] * 4


def test_threads_share_a_first_call(cache):
    op = unary(doubled)
    with ThreadPoolExecutor(4) as pool:
        assert [r.item() for r in pool.map(op, torch.ones(4, 1))] == [2] * 4
    assert len(list(cache.glob("generator_*.a"))) == 1


@pytest.mark.parametrize("schedule", [None, "manual"])
def test_the_key_does_not_depend_on_what_was_defined_before(schedule, cache):
    def blurred(a, out):
        inner, outer, squares = hl.Var(), hl.Var(), hl.Func()
        squares[x] = a[x] * a[x]
        out[x] = hl.sum(squares[x] + hl.RDom([(0, 2)]).x)
        if schedule:
            out.split(x, outer, inner, 4, hl.TailStrategy.GuardWithIf)
            squares.compute_at(out, outer)

    for _ in range(2):
        assert unary(blurred, schedule=schedule)(torch.ones(1)).item() == 3
        for _ in range(95):
            hl.Func()[hl.Var()] = hl.sum(hl.RDom([(0, 1)]).x)
    assert len(list(cache.glob("generator_*.a"))) == 1


def test_a_changed_hand_schedule_is_a_new_kernel(cache):
    def unrolled_by(factor):
        def body(a, out):
            out[x] = a[x] * 2
            out.unroll(x, factor, hl.TailStrategy.GuardWithIf)

        return unary(body, schedule="manual")

    assert [unrolled_by(factor)(torch.ones(1)).item() for factor in (2, 3)] == [2, 2]
    assert len(list(cache.glob("generator_*.a"))) == 2


def test_the_entries_used_longest_ago_make_room(cache, monkeypatch):
    names = [f"entry_{digest(number)}" for number in range(4)]
    for name, hours in zip(names, (5, 4, 3, 2), strict=True):
        Cache(cache).get(
            name, lambda folder, name=name: (folder / f"{name}.a").write_bytes(bytes(10**6))
        )
        for file in cache.glob(f"{name}.*"):
            os.utime(file, (time.time() - 3600 * hours,) * 2)
    assert Cache(cache).find(names[0])
    (cache / "notes.txt").write_text("Not ours.")
    monkeypatch.setenv("HALIDE_TORCH_CACHE_MEGABYTES", "2.5")
    Cache(cache).tidy()
    assert [bool(Cache(cache).find(name)) for name in names] == [True, False, False, True]
    assert (cache / "notes.txt").exists()


STUCK = """
import os, pathlib, sys, time, torch
from halide_torch._compiler.codegen import pipelines
from tests.zoo import sharpen

def stuck(*_):
    pathlib.Path(sys.argv[1] + ".part").write_text(str(os.getpid()))
    os.rename(sys.argv[1] + ".part", sys.argv[1])
    time.sleep(1000)

pipelines.automatic = stuck
sharpen(torch.ones(1, 1, 1), 1.0)
"""


def is_running(process_id):
    status = Path(f"/proc/{process_id}/stat")
    return status.exists() and ") Z " not in status.read_text()


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs Linux")
@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_an_interrupted_build_leaves_neither_children_nor_folders(interruption, cache, tmp_path):
    note = tmp_path / "child"
    process = start("-c", STUCK, note)
    while not note.exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(interruption)
    process.communicate(timeout=60)
    deadline = time.monotonic() + 30
    while is_running(note.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    if interruption == signal.SIGKILL:  # It could not clean up, so the next build does.
        run("import torch; from tests.zoo import softmax; softmax(torch.ones(1, 1))")
    assert not list(cache.glob("building-*"))
