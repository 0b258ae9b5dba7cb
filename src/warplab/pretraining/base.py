"""The base class and the projection head that the pretext tasks share."""

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from warplab.core.config.schema import TrainingConfig
from warplab.data.dataset import Dataset
from warplab.data.samples import Mask, Samples
from warplab.models.backbones.base import EMBEDDING
from warplab.models.backbones.pooling import pool_to_grid
from warplab.models.encoder import Encoder
from warplab.training import distributed
from warplab.training.loop import TrainingContext
from warplab.training.task import Task

GRID_SIZE = 2  # the side length that the last feature map is pooled to
CONTINUED_LR_MULTIPLIER = 0.1  # the full learning rate would undo the earlier training


class Teacher(NamedTuple):
    encoder: Encoder
    samples: Samples  # the images to embed, at the teacher's input resolution
    mask: Mask  # selects the images of `data.pretraining` that `samples` is drawn from


class Method[S](Task):
    """A pretext task: its views, its heads and its loss."""

    view_area = 1.0  # the fraction of the encoder's input pixels that a training view has
    trains = True  # False if the encoder keeps its initial weights
    # The number of the main block that is the output layer if there are no validation labels.
    default_block = 2

    def __init__(self, encoder: Encoder, settings: S, data: Dataset) -> None:
        super().__init__()
        self.encoder, self.settings, self.data = encoder, settings, data
        self.flip: bool = data.info.flip
        self.has_initial_model = False  # False if the encoder starts from random weights
        self.preparation_seconds = 0.0

    @cached_property
    def samples(self) -> Samples:
        """The training images."""
        return self.data.pretraining

    @property
    def default_layer(self) -> str:
        if self.encoder.spec.pretrained:
            return EMBEDDING
        return self.encoder.backbone.main_blocks[: self.default_block][-1]

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        rates = self.encoder.backbone.lr_multipliers
        multiplier = rates.random_init * (CONTINUED_LR_MULTIPLIER if self.has_initial_model else 1)
        multiplier = rates.pretrained if self.encoder.spec.pretrained else multiplier
        return dict.fromkeys(self.encoder.parameters(), multiplier)

    def preprocess_views(self, views: Tensor) -> Tensor:
        """Return `views` normalized, and resized by the same factor as whole images."""
        spec = self.encoder.spec
        side = round(views.shape[-1] * spec.size / spec.preprocessing.size)
        return self.encoder.resize_and_normalize(
            views, self.encoder.backbone.get_supported_size(side)
        )

    def extract_features(self, views: Tensor) -> Tensor:
        x = self.preprocess_views(views)
        with self.autocast(x):
            features: Tensor = self.encoder.backbone(x)
        return features.float()

    @property
    def grid_width(self) -> int:
        return GRID_SIZE**2 * self.encoder.shapes[self.encoder.backbone.blocks[-1]][0]

    def extract_features_and_grid(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding, and the last feature map pooled to 2×2 and flattened.

        Unlike the embedding, the grid retains spatial information.
        """
        x = self.preprocess_views(views)
        with self.autocast(x):
            embedding, feature_map = self.encoder.backbone.compute_embedding_and_map(x)
        return embedding, pool_to_grid(feature_map, GRID_SIZE).float().flatten(1)

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        """Return the V×N training views of N float `images`, and a caption with each target."""
        raise NotImplementedError

    def set_teacher(self, teacher: Teacher) -> None:
        """Receive the teacher. It is called only if the method's `MethodSpec` has a teacher."""
        raise NotImplementedError

    def prepare_for_training(self, training: TrainingConfig, context: TrainingContext) -> None:
        """Run any precomputation that training needs, and set `preparation_seconds`."""

    def _compute_on_rank_zero(self, compute: Callable[[], Tensor]) -> Tensor:
        """Broadcast the result of `compute` from rank 0, and set `preparation_seconds`."""
        start_time = time.monotonic()
        result = compute() if distributed.get_rank() == 0 else None
        result, self.preparation_seconds = distributed.broadcast_from_rank_zero(
            (result, time.monotonic() - start_time)
        )
        assert result is not None
        return result

    def compute_diagnostics(self, images: Tensor) -> dict[str, Any]:
        """Return extra results for metrics.json, from the trained task and float `images`."""
        return {}

    def save_artifacts(self, run_directory: Path) -> dict[str, Any]:
        """Write the artifacts that the method's `MethodSpec` declares, and return their metrics."""
        return {}


def build_projector(input_width: int, output_width: int, hidden_width: int = 512) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, hidden_width, bias=False),
        nn.BatchNorm1d(hidden_width),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_width, output_width),
    )
