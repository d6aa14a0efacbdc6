"""ht.tune and its schedule files. No test here depends on which kernel is faster."""

import json
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import halide_torch as ht
from halide_torch._compiler.build import cache

from ...zoo import over, x, y
from ..formulas import gradients, hl, operator

pytestmark = pytest.mark.compiler

SHAPE = (256, 512)
STORED = Path(__file__).with_name("centred.json")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALIDE_TORCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def centred(scale=1, **options):
    @operator("a[N, D] -> out[N, D]", **options)
    def centred(g):
        total = hl.Func("total")
        total[y] = hl.sum(g.a[over(g.a), y])
        g.out[x, y] = g.a[x, y] * g.a[x, y] - total[y] * scale

    return centred


def assert_right(op, shape, scale=1, device="cpu"):
    def reference(a):
        return a * a - a.sum(1, keepdim=True) * scale

    a = torch.randint(-4, 5, shape).float()
    assert_close(op(a.to(device)).cpu(), reference(a))
    assert_close(gradients(op, a.to(device))[0].cpu(), gradients(reference, a)[0])


@pytest.fixture
def verdicts(monkeypatch):
    """Stands in for the clock: each challenger that is right takes this share of the time."""
    from halide_torch._runtime.trials import Timing, Trials

    race, ratio = Trials.race, [0.5]

    def rigged(*arguments):
        verdict = race(*arguments)
        return Timing(1, ratio[0]) if isinstance(verdict, Timing) else verdict

    monkeypatch.setattr(Trials, "race", rigged)
    return ratio


def answers_in(file):
    (schedule,) = json.loads(file.read_text())["schedules"]
    return [each["answers"] for each in schedule["passes"]]


def test_the_choice_is_used_kept_and_saved(verdicts, own_cache, tmp_path, capsys, monkeypatch):
    op, a, file = centred(), torch.randn(SHAPE), tmp_path / "centred.json"
    default, start = ht.explain(op, a), time.monotonic()
    assert_right(op, SHAPE)
    ht.tune(op, a, seconds=15, save=file)
    assert "tuning centred" in capsys.readouterr().err
    assert time.monotonic() - start < 60
    tuned = ht.explain(op, a)
    assert tuned != default and answers_in(file)[0]
    for shape in (SHAPE, (300, 500), (1, 1), (3, 70)):
        assert_right(op, shape)

    with monkeypatch.context() as patch:
        patch.setenv("HALIDE_TORCH_CACHE_MEGABYTES", "0.001")
        patch.setattr(cache, "_IN_USE_SECONDS", -1)
        cache.Cache(own_cache).tidy()
    assert not list(own_cache.glob("*.so"))
    assert ht.explain(centred(), a) == tuned

    monkeypatch.setenv("HALIDE_TORCH_CACHE", str(tmp_path / "empty"))
    assert ht.explain(centred(), a) == default
    assert ht.explain(centred(schedule=file), a) == tuned


def test_the_default_stays_unless_another_is_faster(verdicts, tmp_path, device):
    verdicts[0], op = 1.0, centred()
    ht.tune(op, torch.randn(SHAPE, device=device), seconds=8, save=tmp_path / "file.json")
    assert answers_in(tmp_path / "file.json") == [{}, {}]
    assert_right(op, SHAPE, device=device)


def test_a_wrong_candidate_and_a_crash_are_survived():
    from halide_torch._compiler.build.first_use import build_candidate
    from halide_torch._runtime.trials import Timing, Trial, Trials
    from halide_torch._runtime.user_operators import passes_of

    a = torch.randn(4, 4)
    forward = [passes_of(op._registration, [a])[0] for op in (centred(), centred(scale=2))]
    right, wrong = (build_candidate(request)[0] for request, _ in forward)
    with Trials([Trial.of(forward[0][1], ())]) as trials:
        assert trials.race(0, right, wrong, 60) == "its values differ"
        trials._process.kill()
        assert "crashed" in trials.race(0, right, right, 60)
        assert isinstance(trials.race(0, right, right, 60), Timing)


def test_a_stored_file_of_format_1_still_applies(recwarn):
    a = torch.randn(SHAPE)
    assert "in parallel tiles of [4, 256]" in ht.explain(centred(schedule=STORED), a)
    assert "in parallel tiles of [4, 256]" not in ht.explain(centred(), a)
    assert_right(centred(schedule=STORED), SHAPE)
    assert not [w for w in recwarn if "schedule file" in str(w.message)]


def test_a_file_for_another_formula_is_ignored():
    op, a = centred(scale=3, schedule=STORED), torch.randn(SHAPE)
    with pytest.warns(UserWarning, match="made for another formula"):
        assert_right(op, SHAPE, scale=3)
    assert ht.explain(op, a) == ht.explain(centred(scale=3), a)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tiles", "not a schedule file"),
        ('{"format": 1, "schedules": [{}]}', "not a schedule file"),
        ('{"format": 2}', "format version 2.*upgrade"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(text, message, tmp_path):
    (file := tmp_path / "file.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        centred(schedule=file)
    with pytest.raises(ValueError, match=message):
        ht.tune(centred(), torch.randn(SHAPE), save=file)
    assert file.read_text() == text


def test_bad_arguments(tmp_path):
    op, a = centred(), torch.randn(SHAPE)
    with pytest.raises(TypeError, match="expected an operator"):
        ht.tune(torch.add, a, a)
    with pytest.raises(ValueError, match="'seconds' to be a positive number"):
        ht.tune(op, a, seconds=0)
    with pytest.raises(FileNotFoundError, match="is no folder"):
        ht.tune(op, a, save=tmp_path / "missing" / "file.json")
    with pytest.raises(ValueError, match="tensors with elements"):
        ht.tune(op, a[:0])
    with pytest.raises(FileNotFoundError, match="no such schedule file"):
        centred(schedule=tmp_path / "missing.json")
