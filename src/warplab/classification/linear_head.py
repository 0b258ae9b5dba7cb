"""Fit a linear head on a frozen encoder, and score the baselines that it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from warplab.classification.estimator import ClassifierEstimator, FitRequest
from warplab.classification.feature_set import FeatureSet
from warplab.classification.fit_result import (
    ClassifierFitResult,
    predict_classes,
    record_out_of_fold,
)
from warplab.classification.head_inputs import (
    HeadInput,
    count_propagation_images,
    extract_feature_sets,
)
from warplab.classification.model_selection import LinearHead, fit_head
from warplab.core.config.schema import Config
from warplab.core.results import CV
from warplab.data.dataset import Dataset
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.backbones.base import PIXELS
from warplab.models.encoder import Encoder
from warplab.models.ensemble import EnsembleBackbone
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.weights import copy_with_shared_weights

NAME = "linear"
MAX_BASELINE_LABELS = 50_000


@dataclass(frozen=True)
class SelectedHead:
    encoder: Encoder  # the one whose features `head` takes
    head: LinearHead


def select_linear_head(
    head_inputs: Sequence[HeadInput], splits: EvaluationSplits, config: Config
) -> SelectedHead:
    feature_sets: list[FeatureSet] = []
    for index, head_input in enumerate(head_inputs):
        pool_size = count_propagation_images(head_input.encoder, splits.data, config)
        feature_sets += extract_feature_sets(head_input, index, splits.data, pool_size)
    head = _fit_head_on_splits(feature_sets, splits)
    return SelectedHead(head_inputs[head.feature_set.encoder_index].encoder, head)


@dataclass(frozen=True)
class LinearHeadEstimator(ClassifierEstimator):
    """Puts a linear head on the frozen encoder."""

    encoder: Encoder  # unlike that of a `FitRequest`, it can be an ensemble
    selected: SelectedHead | None = None  # set if selecting the encoder has already fitted a head

    def fit(self, request: FitRequest) -> ClassifierFitResult:
        splits, config = request.splits, request.config
        selected = self.selected or select_linear_head([HeadInput(self.encoder)], splits, config)
        head, data = selected.head, resize_dataset_for_encoder(selected.encoder, splits.data)
        classifier = _build_classifier(selected.encoder, head, data)
        accumulator = PredictionAccumulator(splits.evaluation_sets)
        record_out_of_fold(accumulator, splits, NAME, head.out_of_fold_scores, head.bias_correction)
        for split, samples in data.held_out.items():
            if split in accumulator.evaluation_sets:
                predictions = predict_classes(classifier, samples)
                accumulator.add_predictions(
                    split, "accuracy", NAME, predictions, balanced="balanced"
                )
        settings = config.transfer.model_dump(include={"labels_per_class", "control"})
        return ClassifierFitResult(
            name=NAME,
            classifier=classifier,
            splits=splits,
            accumulator=accumulator,
            resolved_settings=settings | _describe_head(head),
            out_of_fold_logits=head.out_of_fold_scores,
            bias_correction=accumulator.bias_corrections.get((CV, "accuracy", NAME), 0.0),
        )


def _build_classifier(encoder: Encoder, head: LinearHead, data: Dataset) -> Encoder:
    layer, weight, bias = head.feature_set.layer, head.weight, head.bias
    spec = replace(
        encoder.spec, preprocessing=data.preprocessing, layer=layer, classes=data.classes
    )
    classifier = Encoder(spec, copy_with_shared_weights(encoder.backbone).cpu())
    if isinstance(classifier.backbone, EnsembleBackbone):
        # Make distances between embeddings follow the group weights, for `suggest` and `similar`.
        features = head.heads.features
        scale = features.expand_to_columns(head.heads.group_weights.sqrt()) / features.scale
        classifier.backbone.append_affine_map(features.center, scale)
        weight, bias = weight / scale, bias + weight @ features.center
    assert classifier.head is not None
    classifier.head.load_state_dict({"weight": weight, "bias": bias})
    return classifier.to(encoder.device)


def _describe_head(head: LinearHead) -> dict[str, Any]:
    """Return what was fitted, for the run's resolved settings."""
    feature_set, heads = head.feature_set, head.heads
    description: dict[str, Any] = {
        "mode": NAME,
        "layer": feature_set.layer,
        "unlabelled": 0 if feature_set.unlabeled is None else len(feature_set.unlabeled),
        "propagation_weight": head.mixture.propagation_weight if heads.propagated else 0.0,
    }
    if feature_set.zero_shot_weights is not None:
        description["text_weight"] = round(head.mixture.text_factor * heads.text_weight, 3)
    if len(feature_set.groups) > 1:
        description["feature_weights"] = {
            group.name: round(float(weight), 3)
            for group, weight in zip(feature_set.groups, heads.group_weights, strict=True)
        }
    return description


def add_baseline_scores(
    accumulator: PredictionAccumulator,
    name: str,
    baseline: Encoder,
    splits: EvaluationSplits,
    pool_size: int = 0,
) -> None:
    """Score a linear head on `baseline`. With no `pool_size`, it uses the labels alone."""
    data = resize_dataset_for_encoder(baseline, splits.data)
    if data.held_out:
        rows = data.train.sample_indices(MAX_BASELINE_LABELS)
        if len(rows) < len(data.train):
            data, folds = replace(data, train=data.train.select(rows)), splits.folds[rows]
            splits = replace(splits, data=data, folds=folds, is_scored=splits.is_scored[rows])
    if name == PIXELS:
        feature_sets = [FeatureSet(name, extract_features(baseline, data.train, [name])[name])]
    else:
        feature_sets = extract_feature_sets(HeadInput(baseline), 0, data, pool_size)
    # With a held-out split, the folds only select the weight of label propagation.
    if data.held_out and not pool_size:
        splits = replace(splits, folds=splits.folds * 0)
    head = _fit_head_on_splits(feature_sets, splits)
    record_out_of_fold(accumulator, splits, name, head.out_of_fold_scores, head.bias_correction)
    for split, samples in data.held_out.items():
        (features,) = extract_features(baseline, samples, [head.feature_set.layer]).values()
        accumulator.add_predictions(
            split, "accuracy", name, head.predict_classes(features), balanced="balanced"
        )


def _fit_head_on_splits(feature_sets: Sequence[FeatureSet], splits: EvaluationSplits) -> LinearHead:
    train = splits.data.train
    return fit_head(
        feature_sets,
        train.labels,
        len(splits.data.classes),
        splits.folds,
        splits.is_scored,
        units=train.get_units(),
        corrects_bias=not len(splits.data.val),
    )
