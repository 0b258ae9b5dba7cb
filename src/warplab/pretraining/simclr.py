"""SimCLR (Chen et al., 2020), the contrastive baseline: match two random views of each image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from warplab.core.config import methods as schema
from warplab.data.dataset import Dataset
from warplab.models.encoder import Encoder
from warplab.models.transforms import to_float
from warplab.models.transforms.color import apply_color_jitter
from warplab.models.transforms.geometry import resample_images, sample_crop_matrix
from warplab.pretraining.base import Method, build_projector
from warplab.training.task import Batch, Metrics

PROJECTION_WIDTH = 128


def compute_nt_xent_loss(projections: Tensor, tau: float, view_count: int = 2) -> Tensor:
    """Return the NT-Xent loss of `projections`: all first views, then all second views, and so on.

    With more than two views, the negatives of each positive pair are only the other images' views.
    """
    normalized = F.normalize(projections)
    logits = (normalized / tau @ normalized.T).view(
        view_count, -1, view_count, len(normalized) // view_count
    )
    positive_logits = logits.diagonal(dim1=1, dim2=3)  # view_count×view_count×N
    same_image = torch.eye(logits.shape[1], dtype=torch.bool, device=normalized.device)[:, None]
    negative_logsumexp = logits.masked_fill(same_image, -math.inf).logsumexp((2, 3))
    pair_mask = 1 - torch.eye(view_count, device=normalized.device)[:, :, None]
    pair_losses = F.softplus(negative_logsumexp[:, None] - positive_logits)
    return (pair_mask * pair_losses).sum() / (len(normalized) * (view_count - 1))


def crop_views(
    images: Tensor, areas: tuple[float, float], size: int, flip: bool, settings: schema.ViewsConfig
) -> tuple[Tensor, Tensor]:
    """Return a random color-jittered crop of each image, and its crop matrix.

    A `size` of 0 keeps the size of `images`.
    """
    crops = sample_crop_matrix(images, *areas, flip)
    views = resample_images(images, crops, size, "border")
    return apply_color_jitter(views, settings.colour, settings.grey), crops


class SimCLR(Method[schema.SimCLRConfig]):
    views_per_image = 2
    default_block = 3

    def __init__(self, encoder: Encoder, settings: schema.SimCLRConfig, data: Dataset) -> None:
        super().__init__(encoder, settings, data)
        self.project = build_projector(encoder.width, PROJECTION_WIDTH)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        features = self.extract_features(self._sample_views(to_float(batch.images)))
        return compute_nt_xent_loss(self.project(features), self.settings.tau), {}

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        return self._sample_views(images), [f"view {view}" for view in (1, 2) for _ in images]

    def _sample_views(self, images: Tensor) -> Tensor:
        copies, areas = images.repeat(2, 1, 1, 1), (self.settings.min_area, 1.0)
        return crop_views(copies, areas, 0, self.flip, self.settings)[0]
