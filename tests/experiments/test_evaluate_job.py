"""The evaluate job's scores, and the cache of its baselines' scores."""

from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np

from warplab.core.config.loading import apply_overrides
from warplab.experiments import encoder_scoring
from warplab.experiments.jobs.evaluate import evaluate
from warplab.experiments.jobs.pretrain import pretrain
from warplab.models.resolver import ModelResolver

OUTPUT_DIRECTORY = Path("out")


def test_evaluate_scores_every_layer_and_the_baselines(shapes, make_config, pretrained):
    run = evaluate(
        make_config({"evaluate.probes": ["mlp", "conv"]}),
        ModelResolver()(pretrained.folder),
        shapes,
        OUTPUT_DIRECTORY,
    )
    blocks = {"pixels", "block1", "block2", "block3", "untrained"}
    for split in ("val", "test"):
        scores = run.metrics[split]
        for probe in ("knn", "linear", "knn-10shot", "linear-10shot", "knn-balanced"):
            assert set(scores[probe]) == blocks | {"embedding"}
        assert set(scores["mlp"]) >= blocks <= set(scores["conv"])
    output_layer, val_scores = (
        pretrained.pretraining_metrics.layer,
        pretrained.metrics["val"]["knn"],
    )
    assert (
        val_scores[output_layer]
        == max(val_scores.values())
        == run.metrics["val"]["knn"][output_layer]
    )
    assert run.metrics["test"]["linear"][output_layer] > 60


def test_baseline_scores_are_cached_across_models_until_labels_or_settings_change(
    shapes, make_config, pretrained, foundation, monkeypatch, tmp_path
):
    scored_layers, original = [], encoder_scoring.score_layers

    def record_score_layers(encoder, splits, layers, *args):
        scored_layers.append(layers)
        return original(encoder, splits, layers, *args)

    monkeypatch.setattr(encoder_scoring, "score_layers", record_score_layers)
    config = make_config({"pretrain.foundation": foundation})
    rotnet_run = pretrain(make_config({"pretrain.method": "rotnet"}), shapes, Path("rotnet"))

    def evaluate_and_count_baselines(run, data=shapes, config=config, cache="cache"):
        monkeypatch.setenv("WARPLAB_CACHE", str(tmp_path / cache))
        scored_layers.clear()
        scores = evaluate(config, ModelResolver()(run.folder), data, Path(uuid4().hex)).scores
        return len(scored_layers) - 1, scores.values, scores.details.outcomes

    assert evaluate_and_count_baselines(pretrained)[0] == 3
    count, *cached_results = evaluate_and_count_baselines(rotnet_run)
    assert count == 0 and (3, *cached_results) == evaluate_and_count_baselines(
        rotnet_run, cache="empty"
    )
    relabeled = replace(shapes.test, labels=np.roll(shapes.test.labels, 5))
    assert evaluate_and_count_baselines(rotnet_run, replace(shapes, test=relabeled))[0] == 3
    other_config = apply_overrides(config, {"evaluate.k": 3})
    assert evaluate_and_count_baselines(rotnet_run, config=other_config)[0] == 3
    for file in (tmp_path / "cache").rglob("scores-*"):
        file.write_bytes(file.read_bytes()[:200])
    assert evaluate_and_count_baselines(rotnet_run) == (3, *cached_results)
