"""Bad input is named in the originals' terms."""

import pytest
import torch

from .calls import USUAL

CALLS = {call.name: call for call in USUAL}


def ones(*shape, **options):
    return torch.ones(shape, **options)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("linear_recurrence", {1: ones(2, 4, 3)}, RuntimeError, "'b' to be broadcastable with 'a'"),
        ("linear_recurrence", {"dim": 3}, IndexError, "'dim' to be a dimension of"),
        ("linear_recurrence", {"initial": ones(5)}, RuntimeError, r"'initial' .* to \[2, 3\]"),
        ("linear_recurrence", {0: 0.5}, TypeError, "'a' to be a tensor, got float"),
        ("selective_scan", {1: ones(2, 4, 6)}, RuntimeError, "'delta' .* seqlen is 5 in 'u'"),
        ("selective_scan", {2: ones(4, 3) * 1j}, NotImplementedError, "'A' to be real"),
        ("selective_scan", {3: ones(2, 3, 3, 5)}, RuntimeError, "'B' .* divide dim = 4, got 3"),
        ("selective_scan", {4: ones(2, 5, 3)}, RuntimeError, r"'C' .*\[batch, dstate, seqlen\]"),
        ("selective_scan", {5: ones(3)}, RuntimeError, r"'D' to be of shape \[dim\]"),
        (
            "ms_deform_attn",
            {1: torch.tensor([[3, 4], [2, 2]])},
            RuntimeError,
            "'spatial_shapes' to be the sizes of the 14 pixels",
        ),
        ("ms_deform_attn", {2: torch.tensor([0, 13])}, RuntimeError, "'level_start_index'"),
        ("ms_deform_attn", {1: ones(2, 2) * 2}, RuntimeError, "'spatial_shapes'"),
        ("ms_deform_attn", {4: ones(2, 3, 2, 4)}, RuntimeError, "'attention_weights'"),
        ("spatial_correlation_sample", {1: ones(2, 3, 6, 8)}, RuntimeError, "W is 7 in 'input1'"),
        ("spatial_correlation_sample", {"stride": 0}, ValueError, "'stride' to be at least 1"),
        ("spatial_correlation_sample", {"kernel_size": 7}, RuntimeError, "'kernel_size' to be no"),
        ("spatial_correlation_sample", {"padding": (1, 2, 3)}, ValueError, "'padding' .* a pair"),
        ("spatial_correlation_sample", {"dilation_patch": 2**29}, ValueError, r"past 2\*\*30"),
        ("upfirdn2d", {"up": 1.5}, TypeError, "'up' to be an int, got 1.5"),
        ("upfirdn2d", {"pad": (-9, 0)}, RuntimeError, "'kernel' to be no larger than"),
        ("upfirdn2d", {1: ones(4)}, RuntimeError, r"'kernel' to be of shape \[KH, KW\]"),
        ("upfirdn2d", {0: ones(1, 1, 4, 4).int()}, RuntimeError, "'input' .* floating dtype"),
        ("bilateral_blur", {1: (3, 4)}, ValueError, "'kernel_size' to be odd"),
        ("bilateral_blur", {2: 0.0}, ValueError, "'sigma_color' to be positive"),
        ("bilateral_blur", {2: -ones(2)}, ValueError, "'sigma_color' to be positive"),
        ("bilateral_blur", {3: ones(3, 2)}, RuntimeError, "'sigma_space' .* B is 2 in 'input'"),
        ("bilateral_blur", {"border_type": "wrap"}, ValueError, "'border_type' to be one of"),
        ("chamfer_distance", {1: ones(2, 7, 2)}, RuntimeError, "K is 3 in 'x'"),
        ("chamfer_distance", {1: ones(2, 0, 3)}, RuntimeError, "'y' to be at least one point"),
        ("causal_conv1d", {"activation": "gelu"}, ValueError, "'activation' to be one of"),
        ("causal_conv1d", {"initial_states": ones(2, 4, 3)}, RuntimeError, "'initial_states'"),
        ("causal_conv1d", {"seq_idx": ones(2, 7)}, RuntimeError, "'seq_idx' .* integer dtype"),
        ("gated_delta_rule", {3: ones(2, 19, 2, 2)}, RuntimeError, "'g' .* K is 3 in 'q'"),
        ("gated_delta_rule", {"cu_seqlens": ones(2).int()}, RuntimeError, "a batch of 1"),
        ("mamba2_scan", {3: ones(2, 35, 3, 3), 4: ones(2, 35, 3, 3)}, RuntimeError, "divide heads"),
        ("deform_conv2d", {1: ones(2, 12, 4, 4)}, RuntimeError, "'offset' to be of shape"),
        ("deform_conv2d", {2: ones(2, 3, 3, 2)}, RuntimeError, "'weight' .* divide C = 4"),
        ("na2d", {"dilation": 2}, ValueError, r"'kernel_size' to be within \[4, 5\]"),
        ("knn", {2: 71}, ValueError, "'k' to be at most Q = 70"),
    ],
)
def test_bad_input(name, changes, error, message):
    call = CALLS[name]
    arguments = [changes.get(place, given) for place, given in enumerate(call.arguments())]
    options = call.options | {key: value for key, value in changes.items() if type(key) is str}
    with pytest.raises(error, match=f"{name}: .*{message}"):
        call.ours(*arguments, **options)
