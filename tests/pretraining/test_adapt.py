"""`frozen` and `adapt`, the methods that start from a foundation model."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from model_fixtures import FAMILIES, PRETRAINED_MODELS, download_pretrained  # noqa: F401
from safetensors.torch import save_file

import warplab
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.time_estimate import estimate_pipeline_seconds
from warplab.models.resolver import ModelResolver


@pytest.mark.parametrize("family", FAMILIES)
def test_adapt_updates_only_last_blocks_and_frozen_updates_none(shapes, make_method_config, family):
    name = family.removeprefix("timm/")
    weights = timm.create_model(name).state_dict()
    save_file({key: value.contiguous() for key, value in weights.items()}, f"{name}.safetensors")
    overrides, features = (
        {"pretrain.foundation": f"{name}.safetensors", "methods.adapt.blocks": 1},
        {},
    )
    for method in ("frozen", "adapt"):
        model = warplab.load(
            warplab.pretrain(shapes.folder, method, make_method_config(method, overrides)).folder
        )
        features[method] = model.extract_features(
            torch.from_numpy(shapes.val.get_images()), model.layers
        )
    frozen_weights = warplab.load("frozen").backbone.model.state_dict()
    assert all(torch.equal(value, weights[key]) for key, value in frozen_weights.items())
    is_unchanged = [
        torch.equal(*(by_layer[layer] for by_layer in features.values())) for layer in model.layers
    ]
    assert all(is_unchanged[:-2]) and not is_unchanged[-1]


@pytest.mark.parametrize("lambda_crops", [0, 1])
def test_adapt_trains_with_either_loss_term_on_three_images(
    shapes, make_method_config, lambda_crops
):
    config = make_method_config(
        "adapt", {"methods.adapt.lambda_crops": lambda_crops, "subset.images": 3}
    )
    assert (
        warplab.pretrain(shapes.folder, "run", config).pretraining_metrics.last_history_row["loss"]
        > 0
    )


def test_adapt_samples_are_independent_of_labels(shapes, make_method_config):
    unlabeled = shapes.train.select(slice(None, 9, -1)).drop_labels()
    partly_labeled = replace(shapes, train=shapes.train.select(slice(10)), unlabeled=unlabeled)
    config = make_method_config("adapt", {"methods.adapt.images": 30})
    first, second = (
        create_method(config, data).samples.get_images() for data in (shapes, partly_labeled)
    )
    assert len(first) == 30 and np.array_equal(first, second)


def test_auto_size_depends_on_image_size_and_time_budget(shapes, make_method_config):
    def resolve_size(stored_size, minutes=None):
        preprocessing = replace(shapes.preprocessing, size=stored_size).to_dict()
        data = replace(shapes, info=shapes.info.model_copy(update={"preprocessing": preprocessing}))
        settings = {"pretrain.size": "auto", "pretrain.minutes": minutes}
        return create_method(make_method_config("adapt", settings), data).encoder.spec.size

    assert [
        resolve_size(16),
        resolve_size(200),
        resolve_size(200, 1),
        resolve_size(200, 0.001),
    ] == [112, 160, 160, 112]


def test_tune_completes_trials_of_adapt(shapes, make_method_config):
    config = make_method_config("adapt", {"tune.prune": False})
    assert warplab.tune(shapes.folder, "study", config, trials=3).metrics["trials"] == {
        "complete": 3
    }


def test_time_estimate_increases_with_time_budget(shapes, make_method_config):
    short, long = (
        make_method_config("adapt", {"pretrain.minutes": minutes}) for minutes in (1, 11)
    )
    seconds = [
        estimate_pipeline_seconds([config], shapes, ModelResolver(), False)
        for config in (short, long)
    ]
    assert seconds[1] - seconds[0] == pytest.approx(600, abs=30)


def test_dinov2_classifies_eurosat_with_four_labels_per_class(
    download_pretrained,  # noqa: F811
    public_data,
    make_config,
):
    settings = {
        "method": "frozen",
        "foundation": download_pretrained(PRETRAINED_MODELS[0]),
        "size": 56,
    }
    transfer_settings = {"mode": "auto", "labels_per_class": 4, "control": False}
    config = make_config(
        {
            "pretrain": settings | {"layer": "embedding"},
            "transfer": transfer_settings,
            "subset.images": 500,
        }
    )
    warplab.prepare(public_data / "eurosat/eurosat-3000.zip", "data", config)
    warplab.pretrain("data", "frozen", config)
    run = warplab.transfer("frozen", "data", "classifier", config)
    assert (
        run.scores.get_headline().value > 60 and run.record.resolved_settings["unlabelled"] == 460
    )


def test_vit_drops_patches_only_in_training(shapes, make_method_config):
    config = make_method_config("adapt", {"pretrain.size": 128, "methods.adapt.patches": 0.6})
    method, token_counts = create_method(config, shapes), []
    block = method.encoder.backbone.model.blocks[0]
    block.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1] - 1))
    views = torch.rand(2, 3, 16, 16)
    for training in (True, False):
        method.train(training).extract_features(views)
    assert token_counts == [int(0.6 * 16), 16]
