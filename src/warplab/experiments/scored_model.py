"""The images on which models are compared, and a model's results on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from warplab.core.confidence_intervals import (
    MetricEstimate,
    PairedDifference,
    compute_class_weights,
)
from warplab.core.results import AT_CLASS_SHARES, CV
from warplab.data.dataset import Dataset
from warplab.data.samples import Indices, Mask, Samples
from warplab.evaluation.layer_probing import MAX_SELECTION_IMAGES
from warplab.evaluation.leakage import EvaluationSplits
from warplab.experiments.baselines import FoundationBaseline
from warplab.experiments.label_changes import LabelChanges, compute_label_changes
from warplab.models.encoder import Encoder
from warplab.models.resolver import ModelReference
from warplab.models.training_provenance import TrainingProvenance


@dataclass(frozen=True)
class ComparisonSet:
    """The images on which models are compared: `val`, or else out-of-fold `train`; never `test`."""

    splits: EvaluationSplits
    split: str
    rows: Indices  # indices into `split`
    full_data: Dataset  # with the held-out images that `data` excludes
    class_shares: list[float] | None = None  # if set, all classifiers are weighted to match them

    @classmethod
    def from_dataset(
        cls, data: Dataset, foundation: FoundationBaseline, device: torch.device
    ) -> Self:
        """Select the images, grouping near-duplicates by the same features as `transfer`."""
        merged_data = foundation.merge_near_duplicates(data, device)
        splits = EvaluationSplits.from_dataset(merged_data, TrainingProvenance())
        train, val = splits.data.train, splits.data.val
        split, samples = ("val", val) if len(val) and len(train) else (CV, train)
        return cls(splits, split, samples.sample_indices(MAX_SELECTION_IMAGES), full_data=data)

    def add_class_shares(self, models: Sequence[ModelReference]) -> Self:
        """Return a copy with the mean class shares that `models` estimated on this dataset."""
        estimates = [
            model.run.details.class_shares[self.split]
            for model in models
            if model.run
            and _is_fitted_on(model, self.data)
            and self.split in model.run.details.class_shares
        ]
        return replace(self, class_shares=np.mean(estimates, 0).tolist() if estimates else None)

    @property
    def data(self) -> Dataset:
        return self.splits.data

    def get_images(self, resized_data: Dataset | None = None) -> Samples:
        """Return the compared images, from `resized_data` if it is given."""
        data = resized_data or self.data
        return (data.val if self.split == "val" else data.train).select(self.rows)


@dataclass(frozen=True, eq=False)
class ScoredModel:
    """A model, and whether it predicts each image of `comparison` correctly."""

    comparison: ComparisonSet
    model: ModelReference
    encoder: Encoder
    provenance: TrainingProvenance
    is_correct: Mask
    is_held_out: Mask  # the images that can score this model without data leakage
    exclusion_reason: str  # why `is_held_out` is all False, if it is
    bias_correction: float = 0.0  # in percentage points
    collapsed: bool = False

    @property
    def is_fitted_on_data(self) -> bool:
        """Whether `transfer` trained the model on exactly the dataset of the comparison."""
        return _is_fitted_on(self.model, self.comparison.data)

    @property
    def has_current_labels(self) -> bool:
        """Whether it was trained on this dataset, or on one with the same classes and labels."""
        changes = self.label_changes
        return self.is_fitted_on_data or (changes is not None and not changes.format_summary())

    @cached_property
    def label_changes(self) -> LabelChanges | None:
        """The changes to the classes and labels since training, or None for a plain encoder."""
        if not (classes := self.encoder.spec.classes):
            return None
        # If it was trained on this dataset, any other labels in its provenance are its encoder's,
        # unless they were inherited from a teacher.
        has_teacher = bool(self.model.run and self.model.run.record.lineage.teacher is not None)
        ignore_outdated = self.is_fitted_on_data and not has_teacher
        data = self.comparison.full_data
        return compute_label_changes(classes, self.provenance, data, ignore_outdated)

    @property
    def metric_name(self) -> str:
        return "accuracy" if self.encoder.spec.classes else "knn"

    @property
    def class_shares(self) -> list[float] | None:
        """The class shares at which it is scored, or None for unweighted accuracy."""
        return self.comparison.class_shares if self.encoder.spec.classes else None

    @property
    def weighting_text(self) -> str:
        """The phrase that follows its score in a sentence. Empty for unweighted accuracy."""
        return f" {AT_CLASS_SHARES}" if self.class_shares else ""

    def estimate_accuracy(self, candidate_count: int = 1) -> MetricEstimate | None:
        """Return the accuracy on the model's held-out images, or None if it has none.

        The confidence interval is adjusted for a selection among `candidate_count` models.
        """
        if not self.is_held_out.any():
            return None
        score = self._compute_accuracy(self.is_held_out)
        has_selected_layer = self.comparison.split == "val" and not self.encoder.spec.classes
        value = round(min(100.0, max(0.0, score.value + float(self.bias_correction))), 2)
        layer_count = len(self.encoder.main_layers) if has_selected_layer else 1
        return replace(score, value=value, candidate_count=candidate_count * layer_count)

    def count_shared_images(self, other: "ScoredModel") -> int:
        """Return the number of images that are held out for both models."""
        return int((self.is_held_out & other.is_held_out).sum())

    def compare_with(self, other: "ScoredModel") -> PairedDifference | None:
        """Return the gain over `other` on the images held out for both, or None without any."""
        shared = self.is_held_out & other.is_held_out
        if not shared.any():
            return None
        return self._compute_accuracy(shared).compare_with(other._compute_accuracy(shared))

    def _compute_accuracy(self, mask: Mask) -> MetricEstimate:
        is_correct = self.is_correct[mask].astype(float)
        images = self.comparison.get_images().select(mask)
        units, shares = images.get_units(), self.class_shares
        weights = compute_class_weights(images.labels, shares) if shares else None
        has_groups = len(np.unique(units)) < len(units)
        return MetricEstimate(
            round(100 * float(np.average(is_correct, weights=weights)), 2),
            len(is_correct),
            is_correct,
            units if has_groups else None,
            cross_validated=self.comparison.split == CV,
            weights=weights,
            has_estimated_weights=weights is not None,
        )


def _is_fitted_on(model: ModelReference, data: Dataset) -> bool:
    if not model.run or model.run.record.command != "transfer":
        return False
    return model.run.record.lineage.get_data().hash == data.info.hash
