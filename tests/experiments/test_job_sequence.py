"""Pretraining, evaluation and transfer in sequence: data leakage and degenerate datasets."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from model_fixtures import FAMILIES, FROM_SCRATCH

from warplab.api.data import prepare
from warplab.core.errors import WarplabError
from warplab.data.samples import Samples
from warplab.experiments.jobs.evaluate import evaluate
from warplab.experiments.jobs.pretrain import pretrain
from warplab.experiments.jobs.transfer import transfer
from warplab.models.resolver import ModelResolver

OUTPUT_DIRECTORY = Path("out")


def corrupt_samples(samples):
    return Samples(
        (255 - samples.get_images(),), np.arange(len(samples)), samples.labels[::-1].copy()
    )


def test_test_split_affects_neither_weights_nor_validation_scores(shapes, make_config):
    results = []
    for name, data in (("a", shapes), ("b", replace(shapes, test=corrupt_samples(shapes.test)))):
        run = pretrain(make_config(), data, Path(name))
        scores = evaluate(make_config(), ModelResolver()(run.folder), data, Path(f"{name}-scores"))
        layers = scores.details.baseline_layers
        results.append(
            ((run.folder / "encoder.safetensors").read_bytes(), scores.metrics["val"], layers)
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("backbone", ["wrn-10-1", *FAMILIES])
@pytest.mark.parametrize("method", FROM_SCRATCH)
def test_jobs_run_on_ten_images_with_singleton_class_and_oversized_batch(
    shapes_directory, make_config, method, backbone
):
    for name, count in (("box", 9), ("disc", 1)):
        Path("few", name).mkdir(parents=True)
        for file in sorted((shapes_directory / name).iterdir())[:count]:
            shutil.copy(file, Path("few", name))
    config = make_config({"pretrain": {"method": method, "batch_size": 256, "backbone": backbone}})
    data = prepare("few", Path("data"), config)
    run = pretrain(config, data, Path("run"))
    assert run.record.resolved_settings["batch_size"] == len(data.train)
    scores = evaluate(config, ModelResolver()(run.folder), data, OUTPUT_DIRECTORY)
    assert "knn-balanced" in scores.metrics["test"]
    classifier = transfer(config, ModelResolver()(run.folder), data, Path("classifier"))
    assert "scratch" in classifier.metrics["test"]["accuracy"]


@pytest.fixture(scope="module")
def unlabeled_pretraining(shapes_directory, make_config, tmp_path_factory):
    """Return a dataset without labels, and a run that was pretrained on it."""
    directory = tmp_path_factory.mktemp("unlabeled")
    data = prepare(shapes_directory / "box", directory / "data", make_config())
    return data, pretrain(make_config(), data, directory / "run")


def test_output_layer_is_method_default_without_labels(unlabeled_pretraining):
    _, run = unlabeled_pretraining
    assert run.pretraining_metrics.layer == "block2"


def test_unlabeled_dataset_is_evaluated_with_rankme(unlabeled_pretraining, make_config, capsys):
    data, run = unlabeled_pretraining
    scores = evaluate(make_config(), ModelResolver()(run.folder), data, OUTPUT_DIRECTORY)
    assert scores.metrics["unlabeled"]["rankme"]["untrained"] > 1
    assert "label-free" in capsys.readouterr().err


def test_unlabeled_dataset_is_rejected_by_transfer(unlabeled_pretraining, make_config):
    data, run = unlabeled_pretraining
    with pytest.raises(WarplabError, match="needs labelled images"):
        transfer(make_config(), ModelResolver()(run.folder), data, Path("classifier"))
