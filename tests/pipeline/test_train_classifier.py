"""`train_classifier` and `warplab train`, on a tiny random foundation model."""

import csv
import gc
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import warplab
from warplab.core.config.loading import apply_overrides
from warplab.core.runs import Run
from warplab.evaluation import feature_extraction
from warplab.evaluation.cache import FeatureCache
from warplab.models.resolver import ModelResolver
from warplab.pipeline.default_encoders import select_default_encoders
from warplab.pipeline.steps import PRELIMINARY_CAVEAT, Pipeline, PipelineDirectories

CLASSES = ["blue", "green", "red"]


def make_images(count, seed=0):
    """Return noise images tinted by class, and their class names."""
    images = np.random.default_rng(seed).integers(0, 150, (count, 16, 16, 3), np.uint8)
    for index, image in enumerate(images):
        image[:, :, 2 - index % 3] += 100
    return images, [CLASSES[index % 3] for index in range(count)]


def save_images(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(directory, label or "unlabeled").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(directory, label or "unlabeled", f"{index}.png"))


def read_run_ids(directory):
    files = Path(directory).glob("**/run.json")
    return {
        str(file.parent.relative_to(directory)): Run.open(file.parent).record.id for file in files
    }


@pytest.fixture(scope="module")
def settings(foundation):
    return {
        "tracking": False,
        "pretrain.foundation": foundation,
        "pretrain.epochs": 1,
        "pretrain.size": 32,
    }


@pytest.fixture(scope="module")
def frozen_config(settings):
    return apply_overrides(warplab.Config(), settings, {"pretrain.method": "frozen"})


@pytest.fixture(scope="module")
def default_result(settings, tmp_path_factory):
    """The default pipeline's result on 60 images, of which 18 have labels. Do not modify it."""
    images, labels = make_images(60)
    config, out = apply_overrides(warplab.Config(), settings), tmp_path_factory.mktemp("train")
    return warplab.train_classifier(images, labels[:18] + [None] * 42, out, config=config)


def test_default_pipeline_classifies_new_images(default_result):
    images, labels = make_images(30, seed=1)
    assert default_result.classes == CLASSES
    assert default_result.classify(images) == labels
    assert default_result.predict(images).shape == (30, 3)


def test_default_pipeline_selects_among_the_recipe_encoders(default_result):
    steps = [f"{job}/{name}" for job in ("pretrain", "evaluate") for name in ("adapt", "frozen")]
    assert read_run_ids(default_result.directory).keys() == {*steps, "classifier"}
    lineage = Run.open(default_result.directory / "classifier").record.lineage
    assert lineage.inputs["candidate 1"].name.startswith("adapt")
    assert "candidate 2" in lineage.inputs


def test_result_has_accuracy_with_interval_and_report(default_result):
    low, high = default_result.accuracy.interval
    assert default_result.accuracy.image_count == 18 and low < default_result.accuracy.value <= high
    assert "warplab predict" in str(default_result)
    assert "<html" in default_result.report.read_text()


def test_result_and_its_directory_are_model_references(default_result):
    images, _ = make_images(3)
    warplab.export(default_result, "model.safetensors")
    for reference in (default_result, default_result.directory, "model.safetensors"):
        probabilities = warplab.load(reference).predict(images)
        np.testing.assert_allclose(probabilities, default_result.predict(images), atol=1e-5)


def test_repeated_call_trains_nothing(default_result, settings, monkeypatch):
    shutil.copytree(default_result.directory, "out")
    monkeypatch.setattr(
        "warplab.experiments.jobs.transfer.select_encoder", lambda *_: pytest.fail("selected again")
    )
    images, labels = make_images(60)
    config = warplab.load_config(settings)
    warplab.train_classifier(images, labels[:18] + [None] * 42, "out", config=config)
    assert read_run_ids("out") == read_run_ids(default_result.directory)


def test_new_labels_refit_the_classifier_without_pretraining(default_result, settings):
    shutil.copytree(default_result.directory, "out")
    images, labels = make_images(60)
    config = warplab.load_config(settings)
    result = warplab.train_classifier(images, labels[:24] + [None] * 36, "out", config=config)
    old_ids, new_ids = read_run_ids(default_result.directory), read_run_ids("out")
    unchanged = {name for name in old_ids if old_ids[name] == new_ids[name]}
    assert unchanged == {"pretrain/adapt", "pretrain/frozen"}
    assert result.accuracy.image_count == 24


@pytest.mark.parametrize(
    ("first_index", "new_count", "overrides", "is_kept"),
    [(0, 5, {}, True), (0, 7, {}, False), (1, 2, {}, False), (0, 2, {"data.flip": False}, False)],
)
def test_encoders_are_kept_only_if_a_few_images_are_added(
    default_result, settings, first_index, new_count, overrides, is_kept
):
    shutil.copytree(default_result.directory, "out")
    images, labels = make_images(60)
    images = [*images, *make_images(new_count, seed=2)[0]][first_index:]
    labels = (labels[:18] + [None] * (42 + new_count))[first_index:]
    config = warplab.load_config(settings | overrides)
    warplab.train_classifier(images, labels, "out", config=config)
    old_ids, new_ids = read_run_ids(default_result.directory), read_run_ids("out")
    assert (old_ids["pretrain/adapt"] == new_ids["pretrain/adapt"]) == is_kept
    assert old_ids["classifier"] != new_ids["classifier"]


def test_each_image_is_embedded_once_by_the_frozen_encoder(frozen_config, monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_extraction, "LARGE_WEIGHTS", 0)
    write_features, image_counts = FeatureCache.write, []

    def count_images(cache, keys, features):
        image_counts.append((cache.name, len(keys)))
        write_features(cache, keys, features)

    monkeypatch.setattr(FeatureCache, "write", count_images)
    extra_encoder = {"transfer.extra_encoder": frozen_config.pretrain.foundation}
    config = apply_overrides(frozen_config, extra_encoder)
    images, labels = make_images(130)
    for count in (120, 130):
        warplab.train_classifier(
            images[:count], labels[:18] + [None] * (count - 18), "out", config=config
        )
        assert sum(n for name, n in image_counts if name == image_counts[0][0]) == count


def test_preliminary_classifier_predicts_before_adapt_has_run(settings, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("warplab.experiments.jobs.pretrain.fit", interrupt)
    images, labels = make_images(60)
    with pytest.raises(KeyboardInterrupt):
        config = warplab.load_config(settings)
        warplab.train_classifier(images, labels[:18] + [None] * 42, "out", config=config)
    assert warplab.load("out/classifier").classify(images) == labels
    assert PRELIMINARY_CAVEAT in Run.open(Path("out/classifier")).scores.caveats


def test_files_arrays_and_torch_dataset_give_the_same_classifier(frozen_config):
    images, labels = make_images(18)
    save_images("images", images, labels)
    dataset = torch.utils.data.StackDataset([Image.fromarray(image) for image in images], labels)
    sources = [("images",), (images, labels), (dataset,)]
    expected, *others = (
        warplab.train_classifier(*source, config=frozen_config).predict(images)
        for source in sources
    )
    for probabilities in others:
        np.testing.assert_allclose(probabilities, expected, atol=1e-3)


def test_without_out_no_file_outlives_the_result(frozen_config):
    config = apply_overrides(frozen_config, {"tracking": True})
    result = warplab.train_classifier(*make_images(12), config=config)
    directory = result.directory
    assert directory.is_dir() and not any(Path().iterdir())
    del result
    gc.collect()
    assert not directory.parent.exists()


@pytest.mark.parametrize("labels", [None, ["red"] * 12])
def test_fewer_than_two_classes_fail_before_pretraining(frozen_config, labels):
    with pytest.raises(warplab.WarplabError, match="at least 2 classes"):
        warplab.train_classifier(make_images(12)[0], labels, "out", config=frozen_config)
    assert not Path("out/pretrain").exists()


def test_directory_with_user_files_is_refused(frozen_config):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    with pytest.raises(warplab.WarplabError, match="--force"):
        warplab.train_classifier(*make_images(12), "out", config=frozen_config)
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [
        ("report.html", "mine")
    ]


def test_source_directory_is_refused_as_out_even_with_force(frozen_config):
    save_images("images", *make_images(12))
    with pytest.raises(warplab.WarplabError, match="holds images of the source"):
        warplab.train_classifier("images", out="images", config=frozen_config, force=True)
    assert sorted(path.name for path in Path("images").iterdir()) == CLASSES


@pytest.mark.parametrize(
    ("overrides", "expected_methods"),
    [
        ({"seed": 1}, ["frozen", "adapt", "warp"]),  # the foundation model is unavailable
        ({"pretrain.foundation": None}, ["warp"]),
        ({"pretrain.method": "simclr"}, ["simclr"]),
        ({"compare": ["frozen", "warp"]}, ["frozen", "warp"]),
    ],
)
def test_default_encoders_yield_to_changed_settings(overrides, expected_methods, offline_hub):
    config = select_default_encoders(warplab.load_config(overrides), ModelResolver())
    assert config.compare == expected_methods and config.choose == "best"


def test_pipeline_holds_two_encoders_of_one_method(frozen_config):
    torch.manual_seed(1)
    Path("second").mkdir()
    save_file(timm.create_model("test_vit").state_dict(), "second/test_vit.safetensors")
    second_config = apply_overrides(
        frozen_config, {"pretrain.foundation": "second/test_vit.safetensors"}
    )
    warplab.prepare(make_images(12), "data", frozen_config)
    directories = PipelineDirectories(*map(Path, ("data", "pretrain", "evaluate", "classifier")))
    encoder_configs = {"first": frozen_config, "second": second_config}
    pipeline = Pipeline(frozen_config, encoder_configs, directories, ModelResolver())
    for name in encoder_configs:
        pipeline.pretrain_encoder(name)
    inputs = pipeline.fit_classifier(list(encoder_configs)).record.lineage.inputs
    first, second = inputs["candidate 1"], inputs["candidate 2"]
    assert (first.name, second.name) == ("first", "second") and first.hash != second.hash


@pytest.mark.slow
def test_train_command_takes_a_label_table_and_its_output_predicts(foundation):
    images, labels = make_images(30)
    save_images("images", images, [None] * 30)
    rows = [f"unlabeled/{index}.png,{labels[index]}\n" for index in range(12)]
    Path("labels.csv").write_text("path,label\n" + "".join(rows))
    command = [sys.executable, "-m", "warplab"]
    options = ["--set", f"pretrain.foundation={foundation}", "--set", "pretrain.method=frozen"]
    train = [*command, "train", "images", "--out", "out", "--labels", "labels.csv", *options]
    output = subprocess.run(train, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "out/report.html" in output and Path("mlflow.db").exists()
    subprocess.run([*command, "predict", "out", "images", "--out", "classes.csv"], check=True)
    with Path("classes.csv").open(encoding="utf-8-sig") as file:
        predictions = {Path(row["path"]).stem: row["class"] for row in csv.DictReader(file)}
    assert predictions == {str(index): label for index, label in enumerate(labels)}
