"""Compiles the kernels of ht.ops that a published wheel holds. docs/ops.md lists them."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from halide_torch._compiler.build.kernels import KernelRequest

PROJECT = Path(__file__).resolve().parents[1]
FIRST, EVERY = 1, 0  # The gradients: of the first tensor, or of all.


class Kernels(NamedTuple):
    typical: Mapping[str, int]  # Sizes and ints that guide the schedules.
    # Sizes and ints that well-known models pass. Each set gets kernels of its own.
    common: Sequence[Mapping[str, int]]
    gradients: Sequence[int] = (EVERY,)


def _both(**options: int) -> dict[str, int]:
    return {f"{name}_{axis}": value for name, value in options.items() for axis in "yx"}


_PIXELS = _both(kernel=1, stride=1, padding=0, dilation=1)
_STYLEGAN = [(2, 1, 2, 1), (1, 2, 1, 1), (1, 1, 1, 1), (1, 1, 2, 2)]

KERNELS = {
    "linear_recurrence": Kernels({"N": 16, "T": 1024, "D": 256}, [{"D": 1}]),
    "selective_scan": Kernels({"N": 4, "G": 1, "D": 1024, "L": 512, "S": 16}, [{"S": 16}]),
    "ms_deform_attn": Kernels(
        {"N": 2, "S": 8192, "Q": 2048, "M": 8, "D": 32, "L": 4, "P": 4}, [{"D": 32, "P": 4}]
    ),
    "spatial_correlation_sample": Kernels(
        {"N": 4, "C": 64, "H": 64, "W": 64} | _PIXELS | _both(patch=9, dilation_patch=1),
        [_PIXELS | _both(patch=size, dilation_patch=step) for size, step in ((9, 1), (21, 2))],
    ),
    "upfirdn2d": Kernels(
        {"N": 4, "C": 64, "H": 64, "W": 64, "KH": 4, "KW": 4}
        | _both(up=1, down=1, before=1, after=1),
        [
            {"KH": 4, "KW": 4} | _both(up=up, down=down, before=before, after=after)
            for up, down, before, after in _STYLEGAN
        ],
        (FIRST, EVERY),
    ),
    "bilateral_blur": Kernels(
        {"N": 2, "C": 3, "H": 256, "W": 256} | _both(radius=2), [{"C": 3}], (FIRST, EVERY)
    ),
    "chamfer_distance": Kernels({"N": 8, "P": 2048, "Q": 2048, "K": 3}, [{"K": 3}]),
    "causal_conv1d": Kernels(
        {"N": 4, "D": 2048, "L": 512, "W": 4}, [{"W": w, "dilation": 1} for w in (3, 4)]
    ),
    "gated_delta_rule": Kernels({"T": 1024, "K": 128, "V": 128}, [{"K": 128, "V": 128}]),
    "mamba2_scan": Kernels({"T": 1024, "H": 32, "P": 64, "N": 128}, [{"P": 64, "N": 128}]),
    "deform_conv2d": Kernels(
        {"H": 64, "W": 64, "Y": 64, "X": 64, "G": 1, "U": 1, "C": 64, "O": 64, "KH": 3, "KW": 3},
        [{"KH": 3, "KW": 3}],
    ),
    "na2d": Kernels(
        {"N": 4, "X": 56, "Y": 56, "H": 4, "D": 32, "V": 32, "rows": 7, "columns": 7},
        [{"D": 32, "V": 32, "rows": 7, "columns": 7}],
    ),
    "nearest": Kernels({"P": 4096, "Q": 4096, "D": 3}, [{"D": 3}], ()),
    "neighbour_distances": Kernels({"P": 4096, "Q": 4096, "D": 3, "K": 16}, []),
    "farthest_points": Kernels({"P": 16384, "D": 3}, [{"D": 3}], ()),
}
KERNELS["selective_scan_from"] = KERNELS["selective_scan"]
KERNELS["causal_conv1d_channels_last"] = KERNELS["causal_conv1d"]


def requests() -> Iterator["KernelRequest"]:
    """The common arguments get the widest vectors; and any others a kernel that takes all."""
    from halide_torch._compiler.build.ahead_of_time import members_of
    from halide_torch._compiler.build.kernels import KernelRequest
    from halide_torch._compiler.frontend.discovery import declared_in
    from halide_torch._spec.operators import HALF_DTYPES, KernelId, mask_of

    for member in members_of(declared_in(PROJECT, "ops")):
        spec, (typical, common, gradients) = member.spec, KERNELS[member.spec.name]
        if spec.name.startswith("causal_conv1d") and not spec.absent:  # ht.ops refuses those two.
            continue
        if spec.name == "nearest" and not spec.absent and dict(spec.parameters)["k"] != 16:
            continue
        batch = spec.own_batch
        ints, every = {s.name for s in spec.scalars}, mask_of(t.floating for t in spec.tensors)
        plans = [(given, gradients[:1], ["avx2", "avx512", "cuda"]) for given in common]
        plans.append(({}, gradients, ["baseline", "avx2", "cuda"]))
        if dict(spec.parameters).get("border", "reflect") != "reflect":
            plans = [({}, (EVERY,), ["baseline", "cuda"])]
        for given, masks, variants in plans:
            sizes = tuple((name, value, value) for name, value in given.items() if name not in ints)
            constants = tuple((name, value) for name, value in given.items() if name in ints)
            paths = [batch, *((*batch, mask or every) for mask in masks)]
            for path, variant in itertools.product(paths, variants):
                for dtype in ("float32", *HALF_DTYPES * bool(given and variant == "cuda")):
                    kernel = KernelId(spec.key, path, dtype, variant)
                    yield KernelRequest(
                        member, kernel, sizes, constants, answers={}, typical=(*typical.items(),)
                    )


def main(cache: Path, folder: Path) -> None:
    sys.modules["halide_torch._C"] = None  # type: ignore[assignment]  # Only the compiler is needed.
    from halide_torch._compiler.build.cache import Cache
    from halide_torch._compiler.build.special import build_special, link_special

    link_special(build_special(list(requests()), Cache(cache)), folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
