"""ht.ops against the libraries that it stands in for. `make test-originals` installs them."""

import re

import pytest
import torch

from ..processes import PROJECT, finish, start
from .calls import LARGE, OTHERS, USUAL, assert_agrees, moved

pytestmark = pytest.mark.compiler
originals = pytest.importorskip("benchmarks.originals", reason="needs the `originals` extra")


def is_covered(call):
    """transformers' scan has no groups, and mambapy's runs forwards along dimension 1."""
    if call.name == "selective_scan":
        return all(len(shape) == 3 for shape in call.shapes[3:5])
    if call.name == "linear_recurrence":
        return call.options == {"dim": 1}
    return hasattr(originals, call.name)


@pytest.mark.parametrize(
    "call", list(filter(is_covered, USUAL + OTHERS + LARGE)), ids=lambda call: call.name
)
def test_values_and_gradients(call):
    def original(*arguments, **options):
        result = getattr(originals, call.name)(*moved(arguments, dtype=torch.float32), **options)
        return tuple(r.double() for r in result) if isinstance(result, tuple) else result.double()

    assert_agrees(call, call.ours, original, dtype=torch.float32)


def test_the_models_keep_their_loss_and_gradients():
    report = finish(start(PROJECT / "examples" / "drop_in.py", "--small"))
    assert len(re.findall("same loss and gradients", report)) == 2
