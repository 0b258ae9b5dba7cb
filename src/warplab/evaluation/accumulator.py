"""Accumulate predictions into scores and per-image outcomes, for intervals and paired tests."""

from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from warplab.core.confidence_intervals import compute_balanced_weights, compute_class_weights
from warplab.core.hashing import hash_json
from warplab.core.results import CV, EvaluationResults, ScoreTable
from warplab.core.run_details import RunDetails, SparseConfusion
from warplab.data.samples import Indices, Samples
from warplab.evaluation.class_shares import estimate_class_shares
from warplab.evaluation.cross_validation import is_class_stratified
from warplab.models.task_type import MULTICLASS, TaskType


class PredictionAccumulator:
    def __init__(self, parts: Mapping[str, Samples], task_type: TaskType = MULTICLASS) -> None:
        self.evaluation_sets, self.task_type = dict(parts), task_type
        self.values: ScoreTable = {split: {} for split in parts}
        self.predictions: dict[tuple[str, str, str], list[Indices]] = {}
        self.bias_corrections: dict[tuple[str, str, str], float] = {}
        self.class_shares: dict[str, list[float]] = {}  # for the splits that are weighted

    def add_predictions(
        self,
        split: str,
        probe: str,
        name: str,
        *draws: Tensor,
        balanced: str | None = None,
        bias_correction: float = 0.0,
    ) -> None:
        """Record predictions for `split`, and their mean accuracy in percent.

        Args:
            split: A key of `parts`.
            probe: The metric's key in `values`.
            name: The layer or classifier that made the predictions.
            draws: N predicted classes for each random draw of the training labels.
            balanced: If set, the key under which to record the first draw's balanced accuracy.
            bias_correction: A fraction that is added to the balanced accuracy, and to the accuracy
                if the labels are class-stratified. That of a random sample needs no correction: a
                held-out image's class loses about one label, as in leave-one-out.
        """
        predictions = self.predictions[split, probe, name] = [draw.cpu().numpy() for draw in draws]
        labels = self.evaluation_sets[split].labels
        if bias_correction and is_class_stratified(labels):
            self.bias_corrections[split, probe, name] = bias_correction
        self._update_accuracy(split, probe, name)
        if balanced:
            weights = compute_balanced_weights(labels, split == CV)
            accuracy = self.task_type.compute_accuracy(labels, predictions[0], weights)
            self._set_value(split, balanced, name, accuracy + bias_correction)

    def weight_by_class_shares(self, name: str, pool_predictions: Tensor, class_count: int) -> None:
        """Weight the accuracies of each split whose labels do not represent the unlabeled images.

        All scores of a split get the same weights, whether they are recorded earlier or later.

        Args:
            name: The classifier whose recorded predictions give the confusion matrix.
            pool_predictions: Its predicted classes for a random sample of the unlabeled images.
            class_count: The number of classes in the dataset.
        """
        self.class_shares, pool_classes = {}, pool_predictions.cpu().numpy()
        for split, samples in self.evaluation_sets.items():
            (predictions,) = self.predictions[split, "accuracy", name]
            shares = estimate_class_shares(
                samples.labels, predictions, pool_classes, class_count, split == CV
            )
            if shares is not None:
                self.class_shares[split] = [float(f"{share:.4g}") for share in shares]
        for key in self.predictions:
            self._update_accuracy(*key)

    def copy_scores(self, other: "PredictionAccumulator", layer: str, name: str) -> None:
        """Copy the scores of `layer` from `other`, which has the same images, under `name`."""
        for split, probes in other.values.items():
            for probe, layers in probes.items():
                self.values[split].setdefault(probe, {})[name] = layers[layer]
                if (split, probe, layer) in other.predictions:
                    self.predictions[split, probe, name] = other.predictions[split, probe, layer]
                    self.bias_corrections[split, probe, name] = other.bias_corrections.get(
                        (split, probe, layer), 0.0
                    )

    def compute_confusion(self, split: str, name: str) -> SparseConfusion:
        """Return the confusion matrix in sparse form, with at most one entry per image."""
        (predictions,) = self.predictions[split, "accuracy", name]
        return self.task_type.compute_confusion(self.evaluation_sets[split].labels, predictions)

    def build_details(self, excluded_layers: Collection[str] = ()) -> RunDetails:
        """Return the content of details.json, without the outcomes of `excluded_layers`."""
        outcomes: dict[str, Any] = {}
        for (split, probe, name), draws in self.predictions.items():
            if name not in excluded_layers:
                labels = self.evaluation_sets[split].labels
                masks = (self.task_type.get_correct_mask(labels, draw) for draw in draws)
                bit_strings = [np.where(mask, b"1", b"0").tobytes().decode() for mask in masks]
                outcomes.setdefault(split, {}).setdefault(probe, {})[name] = bit_strings
        split_hashes, group_indices, class_indices = {}, {}, {}
        for split, samples in self.evaluation_sets.items():
            identifiers = samples.get_identifiers()
            split_hashes[split] = hash_json(
                [identifiers["content"].tolist(), samples.labels.tolist()]
            )
            class_indices[split] = " ".join(map(str, samples.labels.tolist()))
            unique_units, unit_indices = np.unique(identifiers["unit"], return_inverse=True)
            if len(unique_units) < len(samples):
                group_indices[split] = " ".join(map(str, unit_indices.tolist()))
        image_counts = {split: len(samples) for split, samples in self.evaluation_sets.items()}
        majority_counts = {
            split: int(np.bincount(samples.labels).max())
            for split, samples in self.evaluation_sets.items()
        }
        return RunDetails(
            image_counts=image_counts,
            majority_class_counts=majority_counts,
            split_hashes=split_hashes,
            group_indices=group_indices,
            class_indices=class_indices,
            class_shares=self.class_shares,
            outcomes=outcomes,
        )

    def build_results(self, output_layer: str) -> EvaluationResults:
        return EvaluationResults(self.values, output_layer, self.build_details())

    def _update_accuracy(self, split: str, probe: str, name: str) -> None:
        labels, draws = self.evaluation_sets[split].labels, self.predictions[split, probe, name]
        shares = self.class_shares.get(split)
        weights = compute_class_weights(labels, shares) if shares else None
        accuracy = fmean(self.task_type.compute_accuracy(labels, draw, weights) for draw in draws)
        bias_correction = self.bias_corrections.get((split, probe, name), 0.0)
        self._set_value(split, probe, name, accuracy + bias_correction)

    def _set_value(self, split: str, probe: str, name: str, accuracy: float) -> None:
        value = round(100 * float(np.clip(accuracy, 0, 1)), 2)
        self.values[split].setdefault(probe, {})[name] = value
