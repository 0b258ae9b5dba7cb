"""Methods for a foundation model: `frozen` leaves it unchanged, `adapt` trains its last blocks.

`adapt` contrasts pairs of views, as `warp` does. Two small crops of one image help most on tiles
and textures, but on their own they lower the accuracy on photos. Large crops of an image and of a
nearest neighbor (Dwibedi et al., 2021) help on all kinds, and with them in the batch the small
crops do no harm.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from warplab.core.config import methods as schema
from warplab.core.config.schema import TrainingConfig
from warplab.data.dataset import Dataset
from warplab.data.samples import Samples
from warplab.evaluation.feature_extraction import extract_features, get_max_unlabeled_count
from warplab.evaluation.nearest_neighbors import find_nearest_neighbors
from warplab.models.backbones.base import EMBEDDING, PIXELS
from warplab.models.encoder import Encoder
from warplab.models.transforms import to_float
from warplab.pretraining.base import Method, build_projector
from warplab.pretraining.simclr import PROJECTION_WIDTH, compute_nt_xent_loss, crop_views
from warplab.pretraining.warp import MIN_SIZE
from warplab.training.loop import TrainingContext
from warplab.training.task import Batch, Metrics

# Relative to pretrain.lr. A few blocks tolerate a higher rate than a whole transformer.
MIN_LR_MULTIPLIER = 0.025


class Frozen(Method[schema.FrozenConfig]):
    trains = False

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        return images[:0], []


class Adapt(Method[schema.AdaptConfig]):
    views_per_image = 2  # per image; determines the batch size
    epoch_multiplier, min_steps = 0.5, 40
    all_images: Tensor  # on the device, so that a step samples neighbors without a host transfer
    neighbor_indices: Tensor  # N×K, into `all_images`

    def __init__(self, encoder: Encoder, settings: schema.AdaptConfig, data: Dataset) -> None:
        super().__init__(encoder, settings, data)
        backbone = encoder.backbone
        self.view_size = backbone.get_supported_size(
            max(MIN_SIZE, round(settings.resolution * encoder.spec.size))
        )
        self.view_area = settings.patches * (self.view_size / encoder.spec.size) ** 2
        last_frozen = [PIXELS, *backbone.blocks][max(0, len(backbone.blocks) - settings.blocks)]
        trainable = set(nn.ModuleList(backbone.freeze_up_to(last_frozen)[1]).parameters())
        for weight in set(backbone.parameters()) - trainable:
            weight.requires_grad_(False)
        backbone.set_patch_keep_rate(settings.patches)
        self.project = build_projector(encoder.width, PROJECTION_WIDTH)
        self.register_buffer("all_images", torch.empty(0, dtype=torch.uint8), persistent=False)
        self.register_buffer("neighbor_indices", torch.empty(0, dtype=torch.long), persistent=False)

    @cached_property
    def samples(self) -> Samples:
        limit = self.settings.images
        return self.data.pretraining.take_by_hash(
            get_max_unlabeled_count(self.encoder) if limit == "auto" else limit
        )

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        return {
            weight: max(MIN_LR_MULTIPLIER, multiplier)
            for weight, multiplier in super().get_lr_multipliers().items()
        }

    def prepare_for_training(self, training: TrainingConfig, context: TrainingContext) -> None:
        def find_neighbors() -> Tensor:
            features = extract_features(self.encoder.to(context.device), self.samples, [EMBEDDING])
            return find_nearest_neighbors(features[EMBEDDING].cpu(), self.settings.neighbours)[1]

        self.neighbor_indices = self._compute_on_rank_zero(find_neighbors)
        self.all_images = torch.from_numpy(self.samples.get_images())

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        small_count = round(self.settings.lambda_crops * len(batch.images))
        rows, paired_images = batch.index[small_count:], batch.images[small_count:]
        if len(self.all_images):  # empty in a step that only measures time
            neighbor_ranks = torch.randint_like(rows, self.neighbor_indices.shape[1])
            paired_images = self.all_images[self.neighbor_indices[rows, neighbor_ranks]]
        images = to_float(batch.images)
        small_views = self._sample_views(images[:small_count].repeat(2, 1, 1, 1), large=False)
        large_views = self._sample_views(
            torch.cat([images[small_count:], to_float(paired_images)]), large=True
        )
        first_views = small_views[:small_count], large_views[: len(rows)]
        second_views = small_views[small_count:], large_views[len(rows) :]
        views = torch.cat([*first_views, *second_views])
        projections = self.project(self.extract_features(views))
        return compute_nt_xent_loss(projections, self.settings.tau), {}

    def preprocess_views(self, views: Tensor) -> Tensor:
        return self.encoder.resize_and_normalize(views, self.view_size)

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        is_large_by_caption = {"small crop, to match\nanother of this image": False}
        is_large_by_caption["large crop, to match\none of a neighbour"] = True
        views = torch.cat(
            [self._sample_views(images, large) for large in is_large_by_caption.values()]
        )
        return views, [caption for caption in is_large_by_caption for _ in images]

    def _sample_views(self, images: Tensor, large: bool) -> Tensor:
        settings, size = self.settings, min(self.view_size, images.shape[-1])
        if not len(images):
            return images[:, :, :size, :size]
        areas = (settings.large_area, 1.0) if large else (settings.min_area, settings.max_area)
        return crop_views(images, areas, size, self.flip, settings)[0]
