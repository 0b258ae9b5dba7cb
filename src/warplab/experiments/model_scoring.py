"""Score a model on a comparison set, at its own input size and without data leakage."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from warplab.classification.fit_result import predict_classes
from warplab.core.config.schema import EvaluateConfig
from warplab.core.results import CV
from warplab.data.dataset import Dataset
from warplab.data.samples import Indices, Mask
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.layer_probing import (
    evaluate_validation_knn,
    get_label_tensor,
    predict_out_of_fold,
)
from warplab.evaluation.probes import predict_knn
from warplab.evaluation.unsupervised_metrics import is_collapsed
from warplab.experiments.scored_model import ComparisonSet, ScoredModel
from warplab.models.encoder import Encoder
from warplab.models.factory import (
    describe_resolution_mismatch,
    resize_dataset_for_encoder,
    supports_bands,
)
from warplab.models.resolver import ModelReference
from warplab.models.training_provenance import TrainingProvenance

NO_PREDICTION = -1


class _Predictions(NamedTuple):
    """A model's predictions for a comparison set. The other fields are as in `ScoredModel`."""

    classes: Indices  # indices into the dataset's classes, or NO_PREDICTION
    is_held_out: Mask
    exclusion_reason: str
    bias_correction: float = 0.0


def score_model(
    comparison: ComparisonSet, model: ModelReference, device: torch.device
) -> ScoredModel:
    """Score a classifier by its own predictions, and a plain encoder by a kNN probe."""
    encoder, labels = model.load().to(device), comparison.get_images().labels
    provenance = TrainingProvenance.from_model(model, comparison.data)
    collapsed = False
    if not supports_bands(encoder, comparison.data):
        predictions = _exclude_all(comparison, "it expects a different number of bands")
    elif collapsed := _is_collapsed_or_diverged(encoder, comparison.data):
        predictions = _exclude_all(comparison, "it has collapsed or diverged")
    elif provenance.is_incomplete:
        predictions = _exclude_all(comparison, "it has no record of its training images")
    elif not len(labels):
        predictions = _exclude_all(comparison, "there are no labels")
    else:
        predictions = _predict_held_out(comparison, model, encoder, provenance)
    return ScoredModel(
        comparison,
        model,
        encoder.cpu(),
        provenance,
        is_correct=encoder.task_type.get_correct_mask(labels, predictions.classes),
        is_held_out=predictions.is_held_out,
        exclusion_reason=predictions.exclusion_reason,
        bias_correction=predictions.bias_correction,
        collapsed=collapsed,
    )


def _exclude_all(comparison: ComparisonSet, reason: str) -> _Predictions:
    image_count = len(comparison.rows)
    return _Predictions(np.full(image_count, NO_PREDICTION), np.zeros(image_count, bool), reason)


def _is_collapsed_or_diverged(encoder: Encoder, data: Dataset) -> bool:
    is_finite = all(tensor.isfinite().all() for tensor in encoder.state_dict().values())
    return not is_finite or is_collapsed(encoder, resize_dataset_for_encoder(encoder, data))


def _predict_held_out(
    comparison: ComparisonSet,
    model: ModelReference,
    encoder: Encoder,
    provenance: TrainingProvenance,
) -> _Predictions:
    is_held_out, reason = _find_held_out_images(comparison, encoder, provenance)
    if encoder.spec.classes:
        classes, is_out_of_fold = _predict_with_classifier(
            comparison, encoder, provenance, is_held_out
        )
        is_held_out |= is_out_of_fold
        out_of_fold_fraction = is_out_of_fold.sum() / max(1, int(is_held_out.sum()))
        bias_correction = out_of_fold_fraction * _get_bias_correction(model, comparison.split)
        return _Predictions(classes, is_held_out, reason, bias_correction)
    if not is_held_out.any():
        return _exclude_all(comparison, reason)
    if comparison.split == "val":
        return _Predictions(_predict_validation_knn(comparison, encoder), is_held_out, reason)
    is_scorable = comparison.splits.is_scored[comparison.rows]
    if not is_scorable.any():
        return _exclude_all(comparison, "fewer than two classes have two independent labels")
    classes = _predict_out_of_fold_knn(comparison, encoder)
    return _Predictions(classes, is_held_out & is_scorable, reason)


def _find_held_out_images(
    comparison: ComparisonSet, encoder: Encoder, provenance: TrainingProvenance
) -> tuple[Mask, str]:
    """Return the images that `encoder` may be evaluated on, and the reason if there are none."""
    images = comparison.get_images()
    if mismatch := describe_resolution_mismatch(encoder, comparison.data):
        return np.zeros(len(images), bool), mismatch
    is_random = ~images.get_actively_selected_mask()
    if not is_random.any():
        return is_random, "all labelled images were actively selected"
    is_unseen = provenance.get_unseen_mask(images, comparison.data, for_selection=True)
    return is_unseen & is_random, "none of the labelled images is held out from its training"


def _predict_validation_knn(comparison: ComparisonSet, encoder: Encoder) -> Indices:
    resized_data, layer = resize_dataset_for_encoder(encoder, comparison.data), encoder.spec.layer
    accumulator = evaluate_validation_knn(encoder, resized_data, [layer])
    (predictions,) = accumulator.predictions["val", "knn", layer]
    return predictions


def _predict_out_of_fold_knn(comparison: ComparisonSet, encoder: Encoder) -> Indices:
    images = comparison.get_images(resize_dataset_for_encoder(encoder, comparison.data))
    features = extract_features(encoder, images, [encoder.spec.layer])[encoder.spec.layer]
    labels = get_label_tensor(images, encoder.device)
    probe = partial(predict_knn, k=EvaluateConfig().k, task_type=encoder.task_type)
    folds = comparison.splits.folds[comparison.rows]
    return predict_out_of_fold(probe, features, labels, folds).cpu().numpy()


def _predict_with_classifier(
    comparison: ComparisonSet, encoder: Encoder, provenance: TrainingProvenance, is_held_out: Mask
) -> tuple[Indices, Mask]:
    """Return the predicted class indices, and the mask of those that are out-of-fold.

    The classifier runs on the images in `is_held_out`. For the others, the out-of-fold predictions
    in `provenance` are used.
    """
    data, images = comparison.data, comparison.get_images()
    class_names = provenance.get_out_of_fold_predictions(images, data).astype(object)
    is_out_of_fold = (class_names != "") & ~is_held_out & ~images.get_actively_selected_mask()
    if is_held_out.any():
        resized_images = comparison.get_images(resize_dataset_for_encoder(encoder, data))
        predictions = predict_classes(encoder, resized_images.select(is_held_out))
        class_names[is_held_out] = np.array(encoder.spec.classes, object)[predictions.numpy()]
    # Match by name, since an older classifier may have other classes.
    class_indices = {name: index for index, name in enumerate(data.classes)}
    indices = np.array([class_indices.get(name, NO_PREDICTION) for name in class_names], np.int64)
    return indices, is_out_of_fold


def _get_bias_correction(model: ModelReference, split: str) -> float:
    """Return the percentage points that `model`'s CV estimate added for the held-out folds.

    They compensate for each fold's classifier being trained on only a part of the labels.
    """
    estimate = model.run.scores.get(CV, "accuracy") if model.run and split == CV else None
    return estimate.bias_correction if estimate else 0.0
