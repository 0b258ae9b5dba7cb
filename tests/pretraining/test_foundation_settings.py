"""`pretrain.foundation` as a baseline, and its precedence over `pretrain.backbone`."""

import pytest

import warplab
from warplab.experiments.ablation import build_variants


@pytest.mark.parametrize("command", ["evaluate", "transfer"])
def test_foundation_is_a_baseline_on_custom_datasets(
    shapes, pretrained, make_method_config, command
):
    config = make_method_config("warp", {"transfer.mode": "auto"})
    run = getattr(warplab, command)(pretrained.folder, shapes.folder, "out", config)
    assert "foundation" in run.scores.baselines


def test_foundation_is_a_baseline_on_benchmarks_only_for_models_derived_from_it(
    pretrained, make_method_config
):
    config = make_method_config("frozen", {"subset.images": 20, "evaluate.max_images": 20})
    warplab.prepare("mnist-5k", "digits", make_method_config("warp"))
    scores = warplab.evaluate(pretrained.folder, "digits", "scratch-scores", config).scores
    assert "foundation" not in scores.baselines
    warplab.pretrain("digits", "frozen", config)
    scores = warplab.evaluate("frozen", "digits", "frozen-scores", config).scores
    assert scores.get_headline("foundation").value == scores.get_headline().value


def test_ablation_scores_frozen_like_the_foundation_baseline(shapes, make_method_config):
    grid = {"seeds": [0], "grid": {"pretrain.method": ["frozen", "adapt"]}}
    run = warplab.ablate(shapes.folder, "grid", make_method_config("adapt", {"ablate": grid}))
    scores = run.metrics["test"]["knn"]
    assert scores["pretrain.method=frozen"]["mean"] == scores["pretrain.method=adapt"]["foundation"]


@pytest.mark.parametrize(("command", "key"), [("ablate", "ablate.grid"), ("tune", "tune.space")])
def test_varying_the_backbone_of_a_foundation_method_is_rejected(
    shapes, make_method_config, command, key
):
    config = make_method_config("adapt", {key: {"pretrain.backbone": ["nin", "wrn-16-1"]}})
    with pytest.raises(warplab.WarplabError, match="adapt takes the network from"):
        getattr(warplab, command)(shapes.folder, "out", config)


def test_grid_varies_the_backbone_only_for_methods_that_use_it(make_method_config):
    grid = {"pretrain.backbone": ["nin", "wrn-16-1"], "pretrain.method": ["frozen", "warp"]}
    assert len(build_variants(make_method_config("adapt", {"ablate.grid": grid}))) == 3


@pytest.mark.parametrize(("method", "expects_warning"), [("frozen", True), ("warp", False)])
def test_pretrain_warns_only_if_the_backbone_setting_is_unused(
    shapes, make_method_config, capsys, method, expects_warning
):
    warplab.pretrain(
        shapes.folder, "run", make_method_config(method, {"pretrain.backbone": "wrn-16-1"})
    )
    assert ("wrn-16-1 is not used" in capsys.readouterr().err) == expects_warning
