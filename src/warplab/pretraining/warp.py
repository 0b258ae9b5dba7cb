"""The `warp` method: contrast small crops, and regress the transform between crops of one image.

It combines the two papers' objectives: instance discrimination and transformation prediction. The
target is the transform from one crop to another, so images need no canonical orientation.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from warplab.core.config import methods as schema
from warplab.data.dataset import Dataset
from warplab.models.encoder import Encoder
from warplab.models.transforms import to_float
from warplab.pretraining.base import Method, build_projector
from warplab.pretraining.simclr import PROJECTION_WIDTH, compute_nt_xent_loss, crop_views
from warplab.training.task import Batch, Metrics

MIN_SIZE = 8
SHIFT_SCALE, ZOOM_SCALE = 2, 3  # bring both regression targets to about unit magnitude


def compute_relative_transform(first: Tensor, second: Tensor) -> Tensor:
    """Return N×5 values: shift, log zoom and mirroring (±1) of `second` relative to `first`."""
    first_sides, second_sides = (crops.diagonal(dim1=1, dim2=2) for crops in (first, second))
    shift, ratio = (second[:, :, 2] - first[:, :, 2]) / first_sides, second_sides / first_sides
    return torch.cat([SHIFT_SCALE * shift, ZOOM_SCALE * ratio.abs().log(), ratio[:, :1].sign()], 1)


class MultiCropMethod[S: schema.WarpConfig | schema.DistilConfig](Method[S]):
    """A task on several low-resolution crops of each image, which cost less than the image."""

    def __init__(self, encoder: Encoder, settings: S, data: Dataset) -> None:
        super().__init__(encoder, settings, data)
        side = data.preprocessing.size
        self.crop_size = max(MIN_SIZE, round(settings.resolution * side))
        self.views_per_image = settings.crops * (self.crop_size / side) ** 2

    def _sample_crops(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return `settings.crops` views of each image, and their crop matrices."""
        settings, copies = self.settings, images.repeat(self.settings.crops, 1, 1, 1)
        areas = settings.min_area, settings.max_area
        return crop_views(copies, areas, self.crop_size, self.flip, settings)


class Warp(MultiCropMethod[schema.WarpConfig]):
    default_block = 3

    def __init__(self, encoder: Encoder, settings: schema.WarpConfig, data: Dataset) -> None:
        super().__init__(encoder, settings, data)
        self.project = build_projector(encoder.width, PROJECTION_WIDTH)
        self.regress = build_projector(2 * self.grid_width, 5)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        settings, image_count = self.settings, len(batch.images)
        views, crops = self._sample_crops(to_float(batch.images))
        embedding, grid = self.extract_features_and_grid(views)
        instance_loss = compute_nt_xent_loss(self.project(embedding), settings.tau, settings.crops)

        # Each crop is paired with the one before it of the same image.
        predicted = self.regress(torch.cat([grid, grid.roll(image_count, 0)], 1))
        transform_loss = F.smooth_l1_loss(
            predicted, compute_relative_transform(crops, crops.roll(image_count, 0))
        )
        return instance_loss + settings.lambda_t * transform_loss, {
            "loss_n": instance_loss,
            "loss_t": transform_loss,
        }

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        views, crops = self._sample_crops(images)
        targets = compute_relative_transform(crops, crops.roll(len(images), 0)).tolist()
        crop_numbers = torch.arange(self.settings.crops).repeat_interleave(len(images)) + 1
        captions = []
        for (x, y, log_width, log_height, mirror), crop_number, previous_number in zip(
            targets, crop_numbers.tolist(), crop_numbers.roll(len(images)).tolist(), strict=True
        ):
            suffix = ", mirrored" if mirror < 0 else ""
            captions.append(
                f"crop {crop_number} to crop {previous_number}:\n"
                f"shift {x / SHIFT_SCALE / 2:z.0%}, {y / SHIFT_SCALE / 2:z.0%}\n"
                f"size {math.exp((log_width + log_height) / ZOOM_SCALE / 2):.2f}x{suffix}"
            )
        return views, captions
