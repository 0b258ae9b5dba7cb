"""The collapse check applies to a trial's encoder, and not to its baselines."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from warplab.core.errors import TrainingError
from warplab.experiments.jobs.trial import run_trial

# Untrained, its LayerScale of 1e-5 makes the class token nearly constant.
ARCHITECTURE = "vit_small_patch14_dinov2"


def run_adapt_trial(make_config, data, output_directory, layer_scale):
    torch.manual_seed(0)
    weights = timm.create_model(ARCHITECTURE, init_values=layer_scale).state_dict()
    save_file(weights, path := f"{ARCHITECTURE}.safetensors")
    pretrain = {"method": "adapt", "foundation": path, "size": 28, "layer": "embedding"}
    settings = {"subset.images": 12, "methods.adapt.blocks": 1, "tune.prune": False}
    config = make_config({"pretrain": pretrain} | settings)
    return run_trial(
        config, data, output_directory, lambda step, score: False, score_baselines=True
    )


def test_trial_completes_if_only_untrained_baseline_is_collapsed(shapes, make_config, tmp_path):
    run = run_adapt_trial(make_config, shapes, tmp_path / "trial", layer_scale=0.5)
    assert run.trial_metrics.progress == 1
    assert run.trial_metrics.baseline_scores.keys() == {"untrained", "pixels"}


def test_trial_fails_if_its_encoder_is_collapsed(shapes, make_config, tmp_path, monkeypatch):
    monkeypatch.setattr("warplab.experiments.jobs.trial.train", lambda *arguments: None)
    with pytest.raises(TrainingError, match="collapsed"):
        run_adapt_trial(make_config, shapes, tmp_path / "trial", layer_scale=1e-7)
