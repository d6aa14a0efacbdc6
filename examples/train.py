"""Trains a small gated network through Halide kernels.

python examples/train.py
torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import os

import torch
from torch import Tensor, nn

import halide_torch as ht


class GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        gated = ht.muladd(self.value(x), self.gate(x).sigmoid(), x)
        return ht.add(gated, self.bias)


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), GatedBlock(32), GatedBlock(32), nn.Linear(32, 1))


def main() -> None:
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(rank)
    device = "cuda" if torch.cuda.is_available() and "RANK" not in os.environ else "cpu"
    model = network().to(device)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(401):
        points = torch.rand(256, 2, device=device) * 4 - 2
        loss = nn.functional.mse_loss(model(points), points[:, :1].sin() * points[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 and rank == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")

    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
