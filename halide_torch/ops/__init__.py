"""Drop-ins for operators that otherwise come as CUDA extensions, for the CPU and CUDA.

Each takes any floating dtype and layout, computes half types in float32, and has derivatives of
every order. The formulas are in `generators/ops`.
"""

from ._bilateral_blur import bilateral_blur
from ._causal_conv1d import causal_conv1d
from ._chamfer_distance import chamfer_distance
from ._deform_conv2d import deform_conv2d
from ._gated_delta_rule import gated_delta_rule
from ._linear_recurrence import linear_recurrence
from ._mamba2_scan import mamba2_scan
from ._ms_deform_attn import ms_deform_attn
from ._na2d import na2d
from ._points import farthest_points, knn
from ._selective_scan import selective_scan
from ._spatial_correlation_sample import spatial_correlation_sample
from ._upfirdn2d import upfirdn2d

__all__ = [
    "bilateral_blur",
    "causal_conv1d",
    "chamfer_distance",
    "deform_conv2d",
    "farthest_points",
    "gated_delta_rule",
    "knn",
    "linear_recurrence",
    "mamba2_scan",
    "ms_deform_attn",
    "na2d",
    "selective_scan",
    "spatial_correlation_sample",
    "upfirdn2d",
]
