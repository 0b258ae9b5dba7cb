"""Average pooling to a grid, on any device."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def pool_to_grid(maps: Tensor, grid: int) -> Tensor:
    """Compute `adaptive_avg_pool2d`, which MPS supports only if `grid` divides the map size."""
    size = maps.shape[-1]
    if size % grid == 0:
        return F.adaptive_avg_pool2d(maps, grid)
    if grid == 2 and size > 1:  # both windows have the same length
        return F.avg_pool2d(maps, size - size // 2, size // 2)
    windows = [(cell * size // grid, math.ceil((cell + 1) * size / grid)) for cell in range(grid)]
    pooled = maps.float()
    for axis in (2, 3):
        means = [pooled.narrow(axis, start, end - start).mean(axis) for start, end in windows]
        pooled = torch.stack(means, axis)
    return pooled.to(maps.dtype)


class GridPool(nn.Module):
    """Average-pools N×C×H×W to N×(C·grid²)."""

    def __init__(self, grid: int = 1) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, maps: Tensor) -> Tensor:
        return pool_to_grid(maps, self.grid).flatten(1)
