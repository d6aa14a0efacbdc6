"""ht.ops against the libraries that it stands in for. `make test-originals` installs them."""

import re

import pytest
import torch

from ..processes import PROJECT, finish, start
from .calls import LARGE, OTHERS, USUAL, assert_agrees, moved

pytestmark = pytest.mark.compiler
originals = pytest.importorskip("benchmarks.originals", reason="needs the `originals` extra")


def is_covered(call):
    """transformers' scan has no groups, mambapy's runs forwards, and the fallbacks do not pack."""
    if call.name == "selective_scan":
        return all(len(shape) == 3 for shape in call.shapes[3:5]) and len(call.shapes) < 9
    if call.name in ("causal_conv1d", "gated_delta_rule", "mamba2_scan"):
        packed = {"seq_idx", "cu_seqlens"} & call.options.keys()
        most = {"causal_conv1d": 3, "gated_delta_rule": 5, "mamba2_scan": 7}[call.name]
        return not packed and len(call.shapes) <= most
    if call.name == "upfirdn2d":  # diffusers' takes no pairs.
        factors = call.options.get("up", 1), call.options.get("down", 1)
        return all(isinstance(f, int) for f in factors) and len(call.options.get("pad", ())) < 4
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


def test_the_example():
    report = finish(start(PROJECT / "examples" / "faster_mamba.py"))
    assert re.search(r"same loss.*\n.*times as fast", report)
