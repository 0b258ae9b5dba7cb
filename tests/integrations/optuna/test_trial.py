"""Single trials and the unsupervised (label-free) objective."""

from dataclasses import replace

import pytest
import torch

import warplab
from warplab.evaluation.unsupervised_metrics import LayerFeatures, compute_unsupervised_scores
from warplab.experiments.jobs.pretrain import pretrain
from warplab.experiments.jobs.trial import choose_objective, run_trial

SETTINGS = {"pretrain.epochs": 8, "pretrain.batch_size": 32}


def test_monitored_trial_matches_pretraining_of_same_length(shapes, make_config, tmp_path):
    # Reading the test split's pixels would raise.
    without_test = replace(shapes, test=replace(shapes.test, arrays=()))
    run = run_trial(
        make_config(SETTINGS), without_test, tmp_path / "trial", lambda step, score: False
    )
    pretrain_run = pretrain(
        make_config(SETTINGS | {"pretrain.epochs": 4}), shapes, tmp_path / "plain"
    )
    assert [row["step"] for row in run.history] == [1, 2, 4, 8]
    assert run.trial_metrics.score == max(pretrain_run.metrics["val"]["knn"].values())
    trial_encoder, pretrain_encoder = (
        warplab.load(result.folder) for result in (run, pretrain_run)
    )
    assert trial_encoder.spec == pretrain_encoder.spec
    torch.testing.assert_close(
        trial_encoder.state_dict(), pretrain_encoder.state_dict(), rtol=0, atol=0
    )


def test_pruned_trial_stops_and_keeps_its_scores(shapes, make_config, tmp_path):
    reported_scores = {}

    def should_prune(step, score):
        reported_scores[step] = score
        return step == 2

    run = run_trial(make_config(SETTINGS), shapes, tmp_path / "trial", should_prune)
    assert run.record.pruned
    assert {row["step"]: row["score"] for row in run.history} == reported_scores
    assert (run.trial_metrics.progress, run.trial_metrics.score) == (0.25, reported_scores[2])


@pytest.mark.parametrize("method", ["rotnet", "decoupling", "simclr", "warp"])
def test_objective_is_label_free_without_labels(method, shapes, make_config, tmp_path):
    empty_split = shapes.train.select(slice(0))
    data = replace(shapes, train=empty_split, val=empty_split, unlabeled=shapes.train)
    config = make_config({"pretrain.method": method, "tune.prune": False})
    run = run_trial(config, data, tmp_path / "trial", lambda step, score: False)
    encoder = warplab.load(run.folder)
    assert choose_objective(config, data) == "label-free"
    layer = run.trial_metrics.layer
    assert compute_unsupervised_scores(encoder, data, [layer]) == {layer: run.trial_metrics.score}


def test_label_free_crops_do_not_depend_on_the_random_state(shapes, pretrained):
    def get_crops(seed):
        torch.manual_seed(seed)
        return LayerFeatures(warplab.load(pretrained.folder), shapes.train, "block2").crops

    first, second = get_crops(0)
    torch.testing.assert_close((first, second), get_crops(1), rtol=0, atol=0)
    assert not torch.equal(first, second)
