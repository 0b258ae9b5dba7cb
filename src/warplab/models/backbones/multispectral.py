"""Run an RGB network on any number of bands, three bands per pass."""

import math
from itertools import pairwise

import torch
from torch import Tensor

MAX_TRIPLES = 5


def count_band_triples(band_count: int) -> int:
    return min(MAX_TRIPLES, math.ceil(band_count / 3))


def split_into_triples(x: Tensor) -> Tensor:
    """Reshape N×C×H×W to (N·T)×3×H×W, padding the last triple by repeating the last band.

    With more than 15 bands, adjacent bands are averaged, as they are highly correlated.
    """
    band_count, channel_count = x.shape[1], 3 * count_band_triples(x.shape[1])
    if band_count > channel_count:
        boundaries = [band_count * index // channel_count for index in range(channel_count + 1)]
        x = torch.stack([x[:, start:end].mean(1) for start, end in pairwise(boundaries)], 1)
    else:
        padding = [x[:, -1:]] * (channel_count - band_count)
        x = torch.cat([x, *padding], 1)
    return x.reshape(-1, 3, *x.shape[2:]).contiguous(memory_format=torch.channels_last)


def concatenate_triples(maps: Tensor, band_count: int) -> Tensor:
    """Reshape (N·T)×D×… to N×(T·D)×…, where T is the number of triples for `band_count`."""
    return maps.reshape(-1, count_band_triples(band_count) * maps.shape[1], *maps.shape[2:])
