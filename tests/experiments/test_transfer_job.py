"""The transfer job's trained modes, and the paper's probes."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import warplab
from warplab.api.data import prepare
from warplab.classification.heads import HeadSpec
from warplab.core.errors import WarplabError
from warplab.experiments.jobs.train_probes import train_probes
from warplab.experiments.jobs.transfer import transfer
from warplab.models.resolver import ModelResolver
from warplab.reporting.text_report import format_summary

OUTPUT_DIRECTORY = Path("out")


@pytest.mark.parametrize(("mode", "blocks"), [("freeze", 1), ("freeze", 3), ("finetune", 2)])
def test_frozen_blocks_stay_bit_identical_and_all_others_train(
    shapes, make_config, pretrained, mode, blocks
):
    settings = {"mode": mode, "blocks": blocks, "epochs": 3}
    run = transfer(
        make_config({"transfer": settings}),
        ModelResolver()(pretrained.folder),
        shapes,
        OUTPUT_DIRECTORY,
    )
    before, after = (
        warplab.load(source_run.folder).backbone.state_dict() for source_run in (pretrained, run)
    )
    frozen = [f"block{n}" for n in range(1, blocks + 1) if mode == "freeze"]
    for key in before:
        assert torch.equal(before[key], after[key]) == (key.split(".")[0] in frozen), key


@pytest.mark.parametrize("mode", ["freeze", "finetune"])
def test_saved_classifier_reproduces_the_reported_accuracy(shapes, make_config, pretrained, mode):
    settings = {"mode": mode, "blocks": 1, "epochs": 50, "precision": "float32", "control": False}
    run = transfer(
        make_config({"transfer": settings}),
        ModelResolver()(pretrained.folder),
        shapes,
        OUTPUT_DIRECTORY,
    )
    is_correct = (
        warplab.load(OUTPUT_DIRECTORY).predict(shapes.test.get_images()).argmax(1)
        == shapes.test.labels
    )
    assert run.metrics["test"]["accuracy"] == {f"{mode}-block1": round(100 * is_correct.mean(), 2)}
    assert is_correct.mean() > 0.8


def test_head_is_initialized_from_class_means_except_in_paper_probes(
    shapes, make_config, pretrained
):
    config = make_config({"transfer.lr": 1e-9})
    transfer_run = transfer(config, ModelResolver()(pretrained.folder), shapes, OUTPUT_DIRECTORY)
    head_specs = [HeadSpec("finetune", "block3"), HeadSpec("scratch")]
    paper_run = train_probes(
        config, "transfer", head_specs, ModelResolver()(pretrained.folder), shapes, Path("paper")
    )
    for name in ("finetune-block3", "scratch"):
        assert transfer_run.history[0][f"{name}/train_accuracy"] > 50
        assert paper_run.history[0][f"{name}/train_accuracy"] < 45


def test_head_weights_stay_bounded_for_identical_images(shapes, make_config, pretrained):
    blank = replace(shapes.train, arrays=(shapes.train.get_images() * 0,))
    empty_split = shapes.val.select(slice(0))  # so that calibration does not scale the head
    data = replace(shapes, train=blank.select(blank.sample_per_class(1, 0)), val=empty_split)
    transfer(make_config(), ModelResolver()(pretrained.folder), data, OUTPUT_DIRECTORY)
    assert warplab.load(OUTPUT_DIRECTORY).head.weight.norm(dim=1).max() < 41


def test_classifiers_trained_together_equal_those_trained_alone(shapes, make_config, pretrained):
    head_specs = [HeadSpec("mlp", "block2"), HeadSpec("conv"), HeadSpec("freeze", "block1")]

    def train_and_get_metrics(specs):
        config = make_config({"probes.epochs": 3})
        row = train_probes(
            config, "probes", specs, ModelResolver()(pretrained.folder), shapes, OUTPUT_DIRECTORY
        ).history[-1]
        return {key: value for key, value in row.items() if "/" in key}

    assert train_and_get_metrics(head_specs) == {
        k: v for spec in head_specs for k, v in train_and_get_metrics([spec]).items()
    }


def test_few_shot_transfer_to_different_image_size_and_channels(
    shapes_directory, make_config, pretrained
):
    config = make_config({"data": {"size": 24, "channels": 1}, "transfer.labels_per_class": 2})
    run = transfer(
        config,
        ModelResolver()(pretrained.folder),
        prepare(shapes_directory, Path("grey"), config),
        OUTPUT_DIRECTORY,
    )
    assert run.details.label_count == 6
    assert warplab.load(OUTPUT_DIRECTORY).predict(next(shapes_directory.rglob("*.png"))).shape == (
        1,
        3,
    )


def test_classifier_is_scored_in_the_precision_that_predict_uses(shapes, make_config, pretrained):
    precisions = []

    def record_dtype(module, _, output):
        if isinstance(module, torch.nn.Linear):
            precisions.append(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        run = transfer(
            make_config({"transfer.precision": "bfloat16"}),
            ModelResolver()(pretrained.folder),
            shapes,
            OUTPUT_DIRECTORY,
        )
    assert (precisions[0], precisions[-1]) == (torch.bfloat16, torch.float32)
    is_correct = (
        warplab.load(OUTPUT_DIRECTORY).predict(shapes.test.get_images()).argmax(1)
        == shapes.test.labels
    )
    assert run.metrics["test"]["accuracy"]["finetune-block3"] == round(100 * is_correct.mean(), 2)


def test_transfer_without_evaluation_data_reports_no_score(shapes, make_config, pretrained):
    empty_split = shapes.val.select(slice(0))
    data = replace(
        shapes,
        train=shapes.train.select(shapes.train.sample_per_class(1, 0)),
        val=empty_split,
        test=empty_split,
    )
    text = format_summary(
        [transfer(make_config(), ModelResolver()(pretrained.folder), data, OUTPUT_DIRECTORY)]
    )
    assert "It has no score" in text and "not calibrated" in text


def test_transfer_without_labels_leaves_no_failed_run(shapes, make_config, pretrained):
    with pytest.raises(WarplabError, match="needs labelled images"):
        transfer(
            make_config(),
            ModelResolver()(pretrained.folder),
            replace(shapes, train=shapes.unlabeled),
            OUTPUT_DIRECTORY,
        )
    assert not list(Path().iterdir())


def test_augmentation_pads_with_black_only_in_paper_probes(shapes, make_config, pretrained):
    bright = replace(shapes.train, arrays=(shapes.train.get_images() | 128,))
    data, input_minimums = replace(shapes, train=bright), []

    def record_minimum(module, inputs):
        if module.training and isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            input_minimums.append(float(inputs[0].min()))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_minimum):
        transfer(
            make_config({"transfer.mode": "scratch"}),
            ModelResolver()(pretrained.folder),
            data,
            OUTPUT_DIRECTORY,
        )
        assert min(input_minimums) > 0  # above the mean
        train_probes(
            make_config(),
            "transfer",
            [HeadSpec("scratch")],
            ModelResolver()(pretrained.folder),
            data,
            Path("paper"),
        )
        assert min(input_minimums) < 0


def test_auto_mode_finetunes_with_many_labels_and_selects_on_validation(
    shapes, pretrained, make_config, monkeypatch
):
    monkeypatch.setattr("warplab.classification.estimator_selection.is_few_shot", lambda *_: False)
    run = warplab.transfer(
        pretrained.folder, shapes.folder, "out", make_config({"transfer.mode": "auto"})
    )
    val = run.metrics["val"]["accuracy"]
    assert val.keys() == {"linear", "finetune-block3", "scratch", "untrained", "pixels"}
    assert val[run.scores.output_name] == max(val["linear"], val["finetune-block3"])
    assert run.scores.get("val", "accuracy").candidate_count == 2
    is_correct = (
        warplab.load("out").predict(shapes.test.get_images()).argmax(1) == shapes.test.labels
    )
    assert run.scores.get_headline().value == pytest.approx(100 * is_correct.mean(), abs=5)
