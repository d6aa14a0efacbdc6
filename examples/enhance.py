"""Trains a small HDRNet-style photo enhancer with an SSIM loss, on the CPU, in under a minute.

    python -m examples.enhance [--steps 400] [--output enhanced.png]

A network looks at a thumbnail and predicts a grid of affine colour maps, which
`bilateral_slice_apply` applies at full size. It learns to undo underexposure, colour casts and
vignettes on five of scikit-image's photographs, and is shown on a sixth.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import skimage
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import halide_torch as ht
from benchmarks import imaging_references as plain
from benchmarks.race import race

BATCH, CROP, THUMBNAIL, DEPTH = 4, 256, 32, 8

Slicer = Callable[[Tensor, Tensor, Tensor], Tensor]
Similarity = Callable[[Tensor, Tensor], Tensor]


class Enhancer(nn.Module):
    def __init__(self, slicer: Slicer, width: int = 24) -> None:
        super().__init__()
        self.slicer = slicer
        # The thumbnail comes with each pixel's distance from the centre.
        self.local = nn.Sequential(
            nn.Conv2d(4, width, 3, stride=2, padding=1, padding_mode="replicate"),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, stride=2, padding=1, padding_mode="replicate"),
            nn.ReLU(),
        )
        self.overall = nn.Linear(width, width)
        self.coefficients = nn.Conv2d(width, 12 * DEPTH, 1)
        self.guide_weights = nn.Parameter(torch.full((3,), 2 / 3))
        for parameter in self.coefficients.parameters():
            nn.init.zeros_(parameter)  # It starts as the identity.

    def forward(self, image: Tensor) -> Tensor:
        thumbnail = F.interpolate(image, (THUMBNAIL, THUMBNAIL), mode="bilinear")
        radius = squared_radius(thumbnail).expand(len(image), 1, -1, -1)
        features = self.local(torch.cat([4 * thumbnail - 1, radius], dim=1))
        features = F.relu(features + self.overall(features.mean((2, 3)))[..., None, None])
        grid = self.coefficients(features).unflatten(1, (12, DEPTH))
        grid = grid + torch.eye(3, 4).view(12, 1, 1, 1)
        guide = (image * self.guide_weights.view(3, 1, 1)).sum(1)
        return self.slicer(grid, guide, image)


def squared_radius(image: Tensor) -> Tensor:
    """0 at the centre and 1 in the corners."""
    rows, columns = (torch.linspace(-1, 1, size) for size in image.shape[-2:])
    return (rows[:, None] ** 2 + columns**2) / 2


def spoil(images: Tensor) -> Tensor:
    """Underexposes each image by a random amount, and gives it a blue cast and a vignette."""
    exposure, cast, vignette = 0.9 + 0.2 * torch.rand(3, len(images), 1, 1, 1)
    gains: Tensor = 0.55 * exposure * torch.tensor([0.75, 0.9, 1.1]).view(3, 1, 1) ** cast
    falloff: Tensor = 1 - 0.6 * vignette * squared_radius(images)
    return images * images.sqrt() * gains * falloff


def load_photographs() -> tuple[list[Tensor], Tensor]:
    """Five to train on, and one to show."""
    data = skimage.data
    arrays = [data.astronaut(), data.chelsea(), data.rocket(), data.immunohistochemistry()]
    arrays += [data.stereo_motorcycle()[0], data.coffee()]
    *training, unseen = (torch.from_numpy(a).permute(2, 0, 1).contiguous() / 255 for a in arrays)
    return training, unseen[None]


def random_batch(photographs: list[Tensor]) -> tuple[Tensor, Tensor]:
    crops = []
    for index in torch.randint(len(photographs), (BATCH,)):
        photograph = photographs[index]
        top, left = (int(torch.randint(size - CROP, ())) for size in photograph.shape[1:])
        crops.append(photograph[torch.randperm(3), top : top + CROP, left : left + CROP])
    targets = torch.stack(crops)
    return spoil(targets), targets


class Trainer:
    def __init__(self, slicer: Slicer, similarity: Similarity) -> None:
        self.model, self.similarity = Enhancer(slicer), similarity
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.005)

    def step(self, images: Tensor, targets: Tensor) -> float:
        enhanced = self.model(images)
        # SSIM hardly sees an even shift in colour, so an L1 term goes with it.
        loss = 1 - self.similarity(enhanced, targets) + F.l1_loss(enhanced, targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def plain_ssim(a: Tensor, b: Tensor) -> Tensor:
    # Depthwise conv2d is several times faster in this layout.
    a, b = (image.contiguous(memory_format=torch.channels_last) for image in (a, b))
    return plain.ssim_map(a, b).mean()


def save_picture(panels: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(12, 3), dpi=110, layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(image[0].clamp(0, 1).permute(1, 2, 0).numpy())
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small HDRNet-style photo enhancer.")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("enhanced.png"))
    options = parser.parse_args()
    torch.manual_seed(0)
    photographs, original = load_photographs()

    trainer = Trainer(ht.imaging.bilateral_slice_apply, ht.imaging.ssim)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, options.steps)
    for _ in (progress := tqdm(range(options.steps), "training")):
        progress.set_postfix(loss=f"{trainer.step(*random_batch(photographs)):.3f}", refresh=False)
        schedule.step()

    with torch.no_grad():
        before = spoil(original)
        after = trainer.model(before)
    titles = [
        f"{name}: SSIM {ht.imaging.ssim(image, original):.3f}"
        for name, image in (("before", before), ("after", after))
    ]
    save_picture({titles[0]: before, titles[1]: after, "original": original}, options.output)
    print(*titles, f"saved {options.output}", sep="\n")

    trainers = {
        "halide-torch": trainer,
        "plain PyTorch": Trainer(plain.bilateral_slice_apply, plain_ssim),
    }
    batch = random_batch(photographs)
    times = race({name: functools.partial(each.step, *batch) for name, each in trainers.items()})
    for name, seconds in times.items():
        print(f"one step with {name}: {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
