"""Score an encoder's layers with the kNN and linear probes."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warplab.core.config.schema import EvaluateConfig
from warplab.core.results import CV
from warplab.data.dataset import Dataset
from warplab.data.samples import Indices, Samples
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.leakage import EvaluationSplits
from warplab.evaluation.probes import predict_knn, predict_linear
from warplab.models.encoder import Encoder
from warplab.models.task_type import TaskType

FEW_SHOT_DRAWS = 5  # random subsets of the labels; a few-shot score is their mean
MAX_SELECTION_IMAGES = 10_000  # per split, for the kNN scores that select layers and models

Probe = Callable[[Tensor, Tensor, Tensor], Tensor]  # (features, labels, queries) -> classes


def get_label_tensor(samples: Samples, device: torch.device) -> Tensor:
    return torch.from_numpy(samples.labels).to(device)


def evaluate_validation_knn(
    encoder: Encoder, data: Dataset, layers: Collection[str], images: int = MAX_SELECTION_IMAGES
) -> PredictionAccumulator:
    """Return the kNN results on `val` that select layers, trials and champions.

    `train` and `val` are each subsampled to `images`. The result is empty if either is empty.
    """
    if not (len(data.train) and len(data.val)):
        return PredictionAccumulator({})
    train = data.train.subsample_to(images)
    accumulator = PredictionAccumulator({"val": data.val.subsample_to(images)}, encoder.task_type)
    train_features = extract_features(encoder, train, layers)
    query_features = extract_features(encoder, accumulator.evaluation_sets["val"], layers)
    labels = get_label_tensor(train, encoder.device)
    for layer in train_features:
        k = EvaluateConfig().k
        predictions = predict_knn(
            train_features[layer], labels, query_features[layer], k, encoder.task_type
        )
        accumulator.add_predictions("val", "knn", layer, predictions)
    return accumulator


def compute_validation_accuracies(
    encoder: Encoder, data: Dataset, layers: Collection[str], images: int = MAX_SELECTION_IMAGES
) -> dict[str, float]:
    return get_knn_accuracies(evaluate_validation_knn(encoder, data, layers, images))


def get_knn_accuracies(accumulator: PredictionAccumulator) -> dict[str, float]:
    return accumulator.values.get("val", {}).get("knn", {})


def select_best_layer(scores: dict[str, float], default: str) -> str:
    """Return the layer with the highest score, or `default` if `scores` is empty."""
    return max(scores, key=lambda layer: scores[layer], default=default)


def predict_out_of_fold(probe: Probe, features: Tensor, labels: Tensor, folds: Indices) -> Tensor:
    """Return each image's predicted class from `probe` fitted to the other folds."""
    predictions = torch.empty_like(labels)
    for fold in np.unique(folds):
        is_held_out = torch.from_numpy(folds == fold)
        predictions[is_held_out] = probe(
            features[~is_held_out], labels[~is_held_out], features[is_held_out]
        )
    return predictions


def list_feasible_shots(splits: EvaluationSplits, settings: EvaluateConfig) -> list[int]:
    """Return the `settings.shots` that every class has enough labels for.

    The list is empty without a held-out split.
    """
    data = splits.data
    labels = data.train.subsample_to(settings.max_images).labels
    class_sizes = np.unique(labels, return_counts=True)[1]
    return [shots for shots in settings.shots if data.held_out and shots <= class_sizes.min()]


def score_layers(
    encoder: Encoder,
    splits: EvaluationSplits,
    layers: Collection[str],
    settings: EvaluateConfig,
    seed: int,
) -> PredictionAccumulator:
    """Score `layers` with the kNN and linear probes, on all labels and on few-shot subsets."""
    if CV in splits.evaluation_sets:
        return _cross_validate_layers(encoder, splits, layers, settings)
    train = splits.data.train.subsample_to(settings.max_images)
    accumulator = PredictionAccumulator(
        {
            split: samples.subsample_to(settings.max_images)
            for split, samples in splits.evaluation_sets.items()
        },
        encoder.task_type,
    )
    first_part, *other_parts = accumulator.evaluation_sets.values()
    train_features = extract_features(encoder, train, layers)
    query_features = extract_features(encoder, sum(other_parts, first_part), layers)
    labels = get_label_tensor(train, encoder.device)
    split_sizes = list(map(len, accumulator.evaluation_sets.values()))
    # Maps the suffix of the probe name to k and the training rows of each draw.
    variants: dict[str, tuple[int, list[slice | Tensor]]] = {"": (settings.k, [slice(None)])}
    for shots in list_feasible_shots(splits, settings):
        draws = (
            train.sample_per_class(shots, FEW_SHOT_DRAWS * seed + draw)
            for draw in range(FEW_SHOT_DRAWS)
        )
        variants[f"-{shots}shot"] = min(settings.k, shots), list(map(torch.from_numpy, draws))
    for layer in train_features:
        features, queries = train_features[layer], query_features[layer]
        for suffix, (k, draw_rows) in variants.items():
            for name, probe in _build_probes(k, encoder.task_type).items():
                draw_predictions = [
                    probe(features[rows], labels[rows], queries).split(split_sizes)
                    for rows in draw_rows
                ]
                balanced = None if suffix else f"{name}-balanced"
                for split, *predictions in zip(
                    accumulator.evaluation_sets, *draw_predictions, strict=True
                ):
                    accumulator.add_predictions(
                        split, name + suffix, layer, *predictions, balanced=balanced
                    )
    return accumulator


def _cross_validate_layers(
    encoder: Encoder,
    splits: EvaluationSplits,
    layers: Collection[str],
    settings: EvaluateConfig,
) -> PredictionAccumulator:
    rows = splits.data.train.sample_indices(settings.max_images)
    train, is_scored = splits.data.train.select(rows), splits.is_scored[rows]
    accumulator = PredictionAccumulator({CV: train.select(is_scored)}, encoder.task_type)
    labels = get_label_tensor(train, encoder.device)
    for layer, features in extract_features(encoder, train, layers).items():
        for name, probe in _build_probes(settings.k, encoder.task_type).items():
            predictions = predict_out_of_fold(probe, features, labels, splits.folds[rows]).cpu()
            accumulator.add_predictions(
                CV,
                name,
                layer,
                predictions[torch.from_numpy(is_scored)],
                balanced=f"{name}-balanced",
            )
    return accumulator


def _build_probes(k: int, task_type: TaskType) -> dict[str, Probe]:
    return {
        "knn": partial(predict_knn, k=k, task_type=task_type),
        "linear": partial(predict_linear, task_type=task_type),
    }
