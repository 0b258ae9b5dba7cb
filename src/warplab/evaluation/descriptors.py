"""A color and texture descriptor without trained weights, which is the same for every model."""

import torch
from torch import Tensor
from torch.nn import functional as F

from warplab.data.samples import Samples
from warplab.models.backbones.pooling import pool_to_grid
from warplab.models.inference import iter_image_batches
from warplab.models.transforms import to_float

SIZE = 32
FILTER_COUNTS, EDGE_FILTER_COUNT = (48, 128), 32
BATCH_VALUES, MAX_BATCH_SIZE = 2**22, 256
MIN_BRIGHTNESS = 0.02


@torch.no_grad()
def compute_descriptors(samples: Samples) -> Tensor:
    """Return N×176 mean responses of two layers of fixed random filters.

    They are invariant to exposure and horizontal flips, and change little under a shift or a crop.
    """
    _, height, width, channels = samples.shape
    generator = torch.Generator().manual_seed(0)
    first_filters = torch.randn(FILTER_COUNTS[0], channels, 3, 3, generator=generator)
    edge_filters = first_filters[:EDGE_FILTER_COUNT]
    edge_filters -= edge_filters.mean((2, 3), keepdim=True)
    second_filters = torch.randn(*reversed(FILTER_COUNTS), 3, 3, generator=generator)

    descriptors = torch.zeros(len(samples), sum(FILTER_COUNTS))
    batch_size = max(1, min(MAX_BATCH_SIZE, BATCH_VALUES // (height * width * channels)))
    batches = iter_image_batches(samples, batch_size, torch.device("cpu"))
    for batch, output in zip(batches, descriptors.split(batch_size), strict=True):
        images = pool_to_grid(to_float(batch), SIZE)
        images = images / images.mean((1, 2, 3), keepdim=True).clamp(min=MIN_BRIGHTNESS) - 1
        for view in (images, images.flip(3)):
            first_maps = F.avg_pool2d(F.conv2d(view, first_filters).relu_(), 2).sqrt_()
            second_maps = F.conv2d(first_maps, second_filters).relu_()
            output += torch.cat([first_maps.mean((2, 3)), second_maps.mean((2, 3))], 1)
    return descriptors


def half_whiten(descriptors: Tensor) -> Tensor:
    """Reduce each principal axis's scale to its square root, so that contrast does not dominate."""
    descriptors = descriptors - descriptors.mean(0)
    descriptors /= descriptors.std(0) + 1e-6
    variances, axes = torch.linalg.eigh(descriptors.T.double() @ descriptors.double())
    projection: Tensor = axes * variances.clamp(min=1e-6) ** -0.25
    return descriptors @ projection.float()
