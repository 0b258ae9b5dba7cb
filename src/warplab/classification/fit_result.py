"""The result of fitting any classifier: its scores, calibration and training provenance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warplab.classification.calibration import fit_logit_scale
from warplab.core.results import CV
from warplab.data.samples import NO_LABEL, Samples
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.cross_validation import get_scorable_mask
from warplab.evaluation.feature_extraction import extract_features, is_large
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.encoder import Encoder
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.inference import run_inference
from warplab.models.training_provenance import SELECTION_ONLY, TRAINED, TrainingProvenance

MAX_CALIBRATION_IMAGES = 2000


@torch.no_grad()
def predict_logits(classifier: Encoder, samples: Samples) -> Iterator[Tensor]:
    """Yield batches of the logits that `predict` computes, from cached features if available.

    Only the features of a large encoder are cached.
    """
    if is_large(classifier) and classifier.head is not None:
        for features in extract_features(classifier, samples, [classifier.spec.layer]).values():
            yield from (
                classifier.head(batch).cpu() for batch in features.split(MAX_CALIBRATION_IMAGES)
            )
        return
    model = classifier.copy_for_inference(classifier.spec.layer)
    batches = run_inference(model.logits, samples, batch_size=model.batch_size, device=model.device)
    yield from (logits.cpu() for logits in batches)


def predict_classes(classifier: Encoder, samples: Samples) -> Tensor:
    decode_scores = classifier.task_type.decode_scores
    return torch.cat([decode_scores(logits) for logits in predict_logits(classifier, samples)])


@dataclass(frozen=True)
class ClassifierFitResult:
    name: str  # the key of the classifier's scores in `accumulator`
    classifier: Encoder
    splits: EvaluationSplits  # at the dataset's stored resolution
    accumulator: PredictionAccumulator
    resolved_settings: dict[str, Any]  # the settings that applied, with a value for each `auto`
    out_of_fold_logits: Tensor | None  # N×K, of the training images
    bias_correction: float = 0.0
    # Replaces the provenance of `train` and `unlabeled`, for a student, which trains on neither.
    student_provenance: TrainingProvenance | None = None

    @property
    def pseudo_labeled_samples(self) -> Samples:
        return self.splits.data.unlabeled.take_by_hash(self.resolved_settings["unlabelled"])

    def weight_by_class_shares(self) -> None:
        """Weight the scores to the class shares of the pseudo-labeled images, if there are any."""
        data = resize_dataset_for_encoder(self.classifier, self.splits.data)
        pool = data.unlabeled.take_by_hash(len(self.pseudo_labeled_samples))
        if len(pool) and self.accumulator.evaluation_sets and not data.info.benchmark:
            predictions = predict_classes(self.classifier, pool)
            self.accumulator.weight_by_class_shares(self.name, predictions, len(data.classes))

    def calibrate_logits(self) -> bool:
        """Scale the last layer in place. Return whether there were held-out labels to fit it to."""
        data = resize_dataset_for_encoder(self.classifier, self.splits.data)
        val, is_scored = data.val.subsample_to(MAX_CALIBRATION_IMAGES), self.splits.is_scored
        if self.out_of_fold_logits is not None and len(val) < is_scored.sum():
            logits = self.out_of_fold_logits[torch.from_numpy(is_scored)]
            labels, bias_correction = data.train.labels[is_scored], self.bias_correction
        elif len(val):
            logits = torch.cat(list(predict_logits(self.classifier, val)))
            labels, bias_correction = val.labels, 0.0
        else:
            return False
        scale = fit_logit_scale(logits, torch.from_numpy(labels), bias_correction)
        assert self.classifier.head is not None
        for weight in self.classifier.head.parameters():
            weight.data *= scale
        return True

    def build_provenance(self) -> TrainingProvenance:
        """Return the record of the images and labels that fitting the classifier used."""
        data = self.splits.data
        (val_predictions,) = self.accumulator.predictions.get(
            ("val", "accuracy", self.name), [None]
        )
        val_provenance = TrainingProvenance.from_labels(
            data.val, data, SELECTION_ONLY, val_predictions
        )
        return (self.student_provenance or self._build_train_provenance()) + val_provenance

    def _build_train_provenance(self) -> TrainingProvenance:
        data, folds = self.splits.data, self.splits.folds
        pseudo_labeled_hashes = self.pseudo_labeled_samples.get_identifiers()["content"]
        unlabeled_provenance = TrainingProvenance(unlabeled_hashes=pseudo_labeled_hashes)
        if self.out_of_fold_logits is None:
            return TrainingProvenance.from_labels(data.train, data, TRAINED) + unlabeled_provenance
        # Predictions for actively selected images are never scored, but help to detect label
        # conflicts.
        is_recorded = self.splits.is_scored | (
            data.train.get_actively_selected_mask() & get_scorable_mask(data.train.labels, folds)
        )
        classes = self.classifier.task_type.decode_scores(self.out_of_fold_logits)
        predictions = np.where(is_recorded, classes.numpy(), NO_LABEL)
        labeled_provenance = TrainingProvenance.from_labels(data.train, data, folds, predictions)
        return labeled_provenance + unlabeled_provenance


def record_out_of_fold(
    accumulator: PredictionAccumulator,
    splits: EvaluationSplits,
    name: str,
    logits: Tensor,
    bias_correction: float = 0.0,
) -> None:
    if CV in accumulator.evaluation_sets:
        predictions = accumulator.task_type.decode_scores(logits)[
            torch.from_numpy(splits.is_scored)
        ]
        accumulator.add_predictions(
            CV, "accuracy", name, predictions, balanced="balanced", bias_correction=bias_correction
        )
