"""Score an encoder's layers and its baselines: with probes, or by RankMe without labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import PIL

from warplab.classification.heads import HeadSpec, build_head
from warplab.classification.supervised_task import train_classifiers
from warplab.core.config.job_specs import EVALUATE, drop_non_semantic_keys
from warplab.core.config.schema import Config
from warplab.core.hashing import hash_json
from warplab.core.out_of_memory import translate_oom_errors
from warplab.core.results import ScoreTable
from warplab.data.dataset import Dataset
from warplab.evaluation import unsupervised_metrics
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.cache import get_cached_scores, hash_network
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.layer_probing import (
    evaluate_validation_knn,
    get_knn_accuracies,
    score_layers,
    select_best_layer,
)
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.backbones.base import EMBEDDING, PIXELS
from warplab.models.encoder import Encoder
from warplab.models.factory import resize_dataset_for_encoder
from warplab.training import distributed
from warplab.training.device import choose_precision
from warplab.training.loop import TrainingContext


def select_output_layer(encoder: Encoder, data: Dataset) -> None:
    """Set `encoder.spec.layer` by kNN accuracy on `val`, as pretraining does."""
    resized_data, layers = resize_dataset_for_encoder(encoder, data), encoder.main_layers
    compute_scores = partial(evaluate_validation_knn, encoder, resized_data, layers)
    scores = get_knn_accuracies(_score_with_cache(compute_scores, encoder, layers, resized_data))
    encoder.spec = replace(encoder.spec, layer=select_best_layer(scores, encoder.spec.layer))


def compute_rankme_scores(
    encoder: Encoder, baselines: Mapping[str, Encoder], data: Dataset
) -> ScoreTable:
    """Return the RankMe of the pixels, of `encoder`'s main layers and of each baseline."""
    scores = _compute_layer_ranks(encoder, [PIXELS, *encoder.main_layers], data)
    for name, baseline in baselines.items():
        layer = baseline.spec.layer
        scores[name] = _compute_layer_ranks(baseline, [layer], data)[layer]
    return {"unlabeled": {"rankme": scores}}


def _compute_layer_ranks(encoder: Encoder, layers: list[str], data: Dataset) -> dict[str, float]:
    resized_data = resize_dataset_for_encoder(encoder, data)
    samples = resized_data.pretraining.take_by_hash(unsupervised_metrics.MAX_IMAGE_COUNT)
    return {
        layer: unsupervised_metrics.compute_rankme(features)
        for layer, features in extract_features(encoder, samples, layers).items()
    }


def compute_probe_accuracies(
    encoder: Encoder,
    baselines: Mapping[str, Encoder],
    splits: EvaluationSplits,
    config: Config,
    context: TrainingContext,
) -> PredictionAccumulator:
    """Return the probes' results for `encoder`'s main layers, the pixels and each baseline."""
    run_probes = partial(_run_probes, splits=splits, config=config, context=context)
    accumulator = run_probes(encoder, encoder.main_layers, "model")
    settings = drop_non_semantic_keys(EVALUATE.select_settings(config))
    for name, baseline in {PIXELS: encoder, **baselines}.items():
        layer = PIXELS if name == PIXELS else baseline.spec.layer
        baseline_accumulator = _score_with_cache(
            partial(run_probes, baseline, [layer], name),
            baseline,
            [layer],
            resize_dataset_for_encoder(baseline, splits.data),
            other_inputs=(settings, splits.folds, splits.is_scored),
        )
        accumulator.copy_scores(baseline_accumulator, layer, name)
    return accumulator


def _run_probes(
    encoder: Encoder,
    layers: list[str],
    name: str,
    splits: EvaluationSplits,
    config: Config,
    context: TrainingContext,
) -> PredictionAccumulator:
    """Return the results of all probes on `layers`. `name` labels the checkpoints and progress."""
    splits = replace(splits, data=resize_dataset_for_encoder(encoder, splits.data))
    with translate_oom_errors("lower evaluate.max_images"):
        accumulator = score_layers(encoder, splits, layers, config.evaluate, config.seed)
    if splits.data.held_out:
        state_directory = context.checkpoint_directory and context.checkpoint_directory / name
        probe_context = replace(
            context,
            section="probes",
            checkpoint_directory=state_directory,
            label=f"{name} probes",
            on_history=None,
        )
        _add_trained_probes(accumulator, encoder, layers, splits.data, config, probe_context)
    return accumulator


def _add_trained_probes(
    accumulator: PredictionAccumulator,
    encoder: Encoder,
    layers: list[str],
    data: Dataset,
    config: Config,
    context: TrainingContext,
) -> None:
    # The embedding has no spatial extent to convolve; the last block is used instead.
    head_specs = {
        (kind, layer): HeadSpec(
            kind, encoder.layers[-2] if (kind, layer) == ("conv", EMBEDDING) else layer
        )
        for kind in config.evaluate.probes
        for layer in layers
        if layer != EMBEDDING or len(layers) == 1
    }
    if not head_specs:
        return
    heads = {
        spec.name: build_head(spec, encoder, data, config.probes, config.seed)
        for spec in head_specs.values()
    }
    task = train_classifiers(encoder, heads, data, config.probes, context)
    for split, samples in accumulator.evaluation_sets.items():
        predictions = task.predict_classes(samples, context.device)
        for (kind, layer), spec in head_specs.items():
            accumulator.add_predictions(split, kind, layer, predictions[spec.name])


def _score_with_cache(
    compute_scores: Callable[[], PredictionAccumulator],
    encoder: Encoder,
    layers: list[str],
    data: Dataset,
    other_inputs: tuple[Any, ...] = (),
) -> PredictionAccumulator:
    """Return `compute_scores()`, cached, as evaluations on one dataset share most baselines.

    The cache key covers all the other arguments.
    """
    # The ranks train probes together, and may not share a cache directory.
    if distributed.get_world_size() > 1:
        return compute_scores()
    network_hash = hash_network(
        encoder, choose_precision(encoder.device), with_weights=layers != [PIXELS]
    )
    split_arrays = [
        (split.get_identifiers()["content"], split.labels)
        for split in (data.train, data.val, data.test)
    ]
    arrays = [np.asarray(value).tolist() for value in (*chain(*split_arrays), *other_inputs)]
    code_version = EVALUATE.version_tag, PIL.__version__  # Pillow resizes the stored images
    key = [code_version, network_hash, layers, data.key, data.preprocessing.to_dict(), arrays]
    return get_cached_scores(hash_json(key), compute_scores)
