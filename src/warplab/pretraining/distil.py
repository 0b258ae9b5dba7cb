"""Feature distillation: predict a teacher's embedding of a whole image from crops of it.

The teacher runs once per image, whereas other tools run it on every view.
"""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.config import methods as schema
from warplab.core.config.schema import TrainingConfig
from warplab.data.samples import Samples
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.nearest_neighbors import center_and_normalize
from warplab.models.backbones.base import EMBEDDING
from warplab.models.transforms import to_float
from warplab.pretraining.base import Teacher
from warplab.pretraining.warp import MultiCropMethod
from warplab.training.loop import TrainingContext
from warplab.training.task import Batch, Metrics


class Distil(MultiCropMethod[schema.DistilConfig]):
    views_per_step = 40  # without negatives, more steps help more than a large batch
    teacher: Teacher  # not a submodule, so checkpoints and optimizers exclude it
    targets: Tensor

    def set_teacher(self, teacher: Teacher) -> None:
        self.teacher, width = teacher, teacher.encoder.embed([]).shape[1]
        self.project = nn.Linear(self.encoder.width, width)
        # A one-row placeholder until the targets are computed, as in a step that only measures
        # time.
        self.register_buffer("targets", torch.ones(1, width).half(), persistent=False)

    @cached_property
    def samples(self) -> Samples:
        return self.data.pretraining.select(self.teacher.mask).take_by_hash(
            len(self.teacher.samples)
        )

    @property
    def default_layer(self) -> str:
        return EMBEDDING

    def prepare_for_training(self, training: TrainingConfig, context: TrainingContext) -> None:
        def compute_targets() -> Tensor:
            encoder, layer = self.teacher.encoder, self.teacher.encoder.spec.layer
            features = extract_features(encoder.to(context.device), self.teacher.samples, [layer])
            encoder.cpu()
            return center_and_normalize(features[layer]).half().cpu()

        self.targets = self._compute_on_rank_zero(compute_targets)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        predicted = self.project(
            self.extract_features(self._sample_crops(to_float(batch.images))[0])
        )
        targets = self.targets[batch.index % len(self.targets)].repeat(self.settings.crops, 1)
        return 1 - F.cosine_similarity(predicted, targets.float()).mean(), {}

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        views, _ = self._sample_crops(images)
        return views, ["to match the teacher\non the whole image"] * len(views)
