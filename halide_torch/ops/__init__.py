"""Drop-ins for operators that otherwise come as CUDA extensions, for the CPU and CUDA.

Each takes any floating dtype and layout, computes half types in float32, and has derivatives of
every order. The formulas are in `generators/ops`.
"""

from ._bilateral_blur import bilateral_blur
from ._chamfer_distance import chamfer_distance
from ._linear_recurrence import linear_recurrence
from ._ms_deform_attn import ms_deform_attn
from ._selective_scan import selective_scan
from ._spatial_correlation_sample import spatial_correlation_sample
from ._upfirdn2d import upfirdn2d

__all__ = [
    "bilateral_blur",
    "chamfer_distance",
    "linear_recurrence",
    "ms_deform_attn",
    "selective_scan",
    "spatial_correlation_sample",
    "upfirdn2d",
]
