"""An op is named by its formula, so an exported program runs the one that it was exported with."""

import pytest
import torch

from ..compiler.formulas import hl, operator
from ..processes import run

pytestmark = pytest.mark.compiler

x, FACTOR = hl.Var("x"), 2


def scaled(**options):
    """By a global, which its signature and its closure say nothing of."""

    @operator("a[N] -> out[N]", **options)
    def scale(g):
        g.out[x] = g.a[x] * FACTOR

    return scale


def test_the_name_follows_the_formula_alone(monkeypatch):
    first = scaled().op
    # Programs hold this name, so no release may change it.
    assert str(first) == "halide_torch_formula_b855be88b711de91.scale.default"
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert scaled().op is not first
    monkeypatch.undo()
    assert scaled(schedule="manual").op is first


def test_definitions_that_share_an_op_keep_their_own_kernels():
    plain, by_hand, a = scaled(), scaled(schedule="manual"), torch.ones(3)
    assert plain.op is by_hand.op
    assert plain(a).tolist() == by_hand(a).tolist() == [2, 2, 2]
    assert [len(op._registration.executor.plans(())) for op in (plain, by_hand)] == [1, 1]


def test_a_program_finds_its_own_formula_or_says_why_not(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, a):
            return scale(a)

    scale = scaled()
    torch.export.save(torch.export.export(Model(), (torch.ones(1),)), tmp_path / "model.pt2")
    script = """
        import sys, torch
        from tests.calls import test_exported as module
        for factor in (5, 2):
            module.FACTOR = factor
            module.scaled()
            try:
                print(torch.export.load(sys.argv[1]).module()(torch.ones(1)).item())
            except RuntimeError as error:
                print(error)
    """
    refusal, value = run(script, tmp_path / "model.pt2").splitlines()[-2:]
    assert "exported with a formula for 'scale' that is not defined here" in refusal
    assert value == "2.0"


def test_generate_may_use_what_is_defined_after_it():
    import torch.export.pt2_archive._package  # Then a definition is read at once too.

    @operator("a[N] -> out[N]")
    def early(g):
        g.out[x] = late(g.a[x])

    def late(value):
        return value + 1

    assert early(torch.ones(1)).item() == 2
