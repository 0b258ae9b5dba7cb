"""The input of a linear head: precomputed features, in groups that are weighted separately."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from warplab.evaluation.ridge import compute_standardization

MIN_RELATIVE_SCALE = 1e-4  # of the mean absolute feature; smaller differences are rounding errors
MAX_STATISTICS_ROWS = 8192


class FeatureGroup(NamedTuple):
    name: str
    width: int  # the number of consecutive columns
    default_weight: float = 1.0


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """A candidate input of the head: the features of one layer of one encoder."""

    layer: str
    labeled: Tensor  # N×D features of the labeled images
    unlabeled: Tensor | None = None  # M×D features for label propagation
    encoder_index: int = 0
    groups: Sequence[FeatureGroup] = ()  # empty means one group
    zero_shot_weights: Tensor | None = None  # D×K, from the features to the text prior's logits
    # Public weights give features on a meaningful common scale, so those are not standardized.
    is_pretrained: bool = False

    def list_groups(self) -> Sequence[FeatureGroup]:
        return self.groups or [FeatureGroup(self.layer, self.labeled.shape[1])]


class NormalizedFeatures:
    """A feature set with each group centered and scaled to unit RMS norm. No label is used."""

    def __init__(self, feature_set: FeatureSet) -> None:
        self.feature_set = feature_set
        self.widths = [group.width for group in feature_set.list_groups()]
        self.parts = [x for x in (feature_set.labeled, feature_set.unlabeled) if x is not None]
        step = sum(map(len, self.parts)) // MAX_STATISTICS_ROWS + 1
        sample = torch.cat([x[::step] for x in self.parts]).cpu().nan_to_num()
        self.center, scale = compute_standardization(sample)
        scale = torch.ones_like(scale) if feature_set.is_pretrained else scale
        variances = (sample.var(0, correction=0) / scale.square()).split(self.widths)
        scale *= self.expand_to_columns(torch.stack([group.sum().sqrt() for group in variances]))
        self.scale = scale.clamp(min=MIN_RELATIVE_SCALE * float(sample.abs().mean()) + 1e-12)

    def normalize(self, features: Tensor) -> Tensor:
        return (features.cpu().nan_to_num() - self.center).div_(self.scale)

    def expand_to_columns(self, group_values: Tensor) -> Tensor:
        return group_values.repeat_interleave(torch.tensor(self.widths))

    @cached_property
    def x(self) -> Tensor:
        """The (N+M)×D normalized features, those of the labeled images first."""
        return self.normalize(torch.cat(self.parts))
