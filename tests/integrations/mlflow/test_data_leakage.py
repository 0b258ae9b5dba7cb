"""Data leakage: no sequence of commands evaluates a model on its training labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import warplab
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.integrations.mlflow.result import format_registrations
from warplab.models.training_provenance import PROVENANCE_FILE
from warplab.reporting.text_report import format_summary

AUTO_SETTINGS = {"data.val_fraction": "auto", "data.test_fraction": "auto", "transfer.mode": "auto"}
# Near-duplicate search finds different pairs of synthetic shapes at each size and in each band.
NO_NEAR_DUPLICATES = {"data.near_duplicates": False}
# With these settings, the classifier memorizes random labels.
MEMORIZE_NOISE = {"transfer": {"epochs": 60, "shift": 0, "flip": False, "control": False}}


def write_noise_table(count, group=None, suffix="png"):
    rng, rows = np.random.default_rng(0), ["path,label,group"]
    Path("noise").mkdir(exist_ok=True)
    for index in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((16, 16), Image.Resampling.BICUBIC).save(f"noise/{index}.{suffix}")
        rows.append(f"{index}.{suffix},{'ab'[index % 2]},{group(index) if group else ''}")
    Path("noise/labels.csv").write_text("\n".join(rows))
    return "noise/labels.csv"


def is_chance_level(score):
    return score.interval[0] <= 50


def test_classifier_is_not_scored_on_resplit_reencoded_or_regrouped_training_images(
    project, make_config, pretrained
):
    first = warplab.prepare(write_noise_table(160), "first", make_config())
    warplab.transfer(pretrained.folder, "first", "old", make_config(MEMORIZE_NOISE))
    is_correct = (
        warplab.load("old").predict(first.train.get_images()).argmax(1) == first.train.labels
    )
    assert is_correct.mean() > 0.9
    warplab.pretrain(
        "first", "descendant", make_config({"pretrain.init": "old", "pretrain.lr": 1e-9})
    )
    resplit_config = make_config({"data.val_fraction": 0.45, "data.test_fraction": 0.3})
    for index, options in enumerate([{}, {"suffix": "jpg"}, {"group": lambda n: n // 2}]):
        data = warplab.prepare(write_noise_table(160, **options), f"again{index}", resplit_config)
        (registration,) = warplab.register("old", data.folder)
        assert registration.images < len(data.val) / 2 and registration.interval[0] <= 50
        for command in (warplab.evaluate, warplab.transfer):
            scores = command("descendant", data.folder, command.__name__, make_config()).scores
            assert is_chance_level(scores.get_headline()) and "Not scored" in " ".join(
                scores.caveats
            )
            assert scores.details.image_counts["val"] == registration.images


@pytest.mark.parametrize("mode", ["auto", "freeze"])
def test_few_labels_are_all_used_for_training_and_cross_validated(
    project, make_config, pretrained, mode
):
    config = make_config(AUTO_SETTINGS | {"transfer.mode": mode})
    data = warplab.prepare(write_noise_table(40), "data", config)
    run = warplab.transfer(pretrained.folder, "data", "classifier", config)
    score = run.scores.get_headline()
    assert (run.scores.details.label_count, score.image_count, run.scores.split) == (40, 40, "cv")
    assert is_chance_level(score) and "on 40 images, by cross-validation" in format_summary([run])
    (registration,) = warplab.register("classifier", "data")
    assert (registration.score, registration.images) == (pytest.approx(score.value, abs=0.02), 40)

    scores = warplab.evaluate(pretrained.folder, "data", "scores", config).scores
    assert is_chance_level(scores.get_headline()) and scores.list_main_probes("cv") == [
        "knn",
        "linear",
    ]
    assert not warplab.evaluate("classifier", "data", "scores", config).scores.has_labels
    # The classifier's folds split these groups, so its out-of-fold predictions are now invalid.
    warplab.prepare(write_noise_table(len(data.train), lambda n: n // 10), "data", config)
    assert warplab.register("classifier", "data")[0].score is None


def test_comparison_weights_both_versions_by_the_challengers_class_shares(
    project, make_config, pretrained, monkeypatch
):
    settings = AUTO_SETTINGS | {"transfer.control": False}
    data = warplab.prepare(write_noise_table(40), "data", make_config(settings))
    warplab.transfer(pretrained.folder, "data", "old", make_config(settings))
    assert "class shares" not in warplab.register("old", "data")[0].shown
    build_details = PredictionAccumulator.build_details

    def build_weighted_details(accumulator):
        accumulator.weight_by_class_shares("linear", (torch.arange(100) > 90).long(), 2)
        return build_details(accumulator)

    encoder = warplab.pretrain("data", "encoder", make_config(settings))
    monkeypatch.setattr(PredictionAccumulator, "build_details", build_weighted_details)
    run = warplab.transfer(encoder.folder, "data", "new", make_config(settings))
    score, shares = run.scores.get_headline(), run.details.class_shares["cv"]
    recalls = np.bincount(data.train.labels, score.outcomes) / 20
    assert recalls[0] != recalls[1] and max(shares) > 0.7
    assert score.value - score.bias_correction == pytest.approx(100 * recalls @ shares, abs=0.02)
    (registration,) = warplab.register("new", "data")
    assert registration.score == pytest.approx(score.value, abs=0.02)
    assert "in accuracy at the estimated class shares" in registration.reason


def test_challenger_with_more_labels_is_compared_with_champion_on_all_labels(
    project, make_config, pretrained, shapes_directory
):
    config = make_config(AUTO_SETTINGS | NO_NEAR_DUPLICATES)
    files = sorted(shapes_directory.glob("*/*"), key=lambda f: int(f.stem))
    for count in (6, 90):
        rows = [f"{file},{file.parent.name if n < count else ''}" for n, file in enumerate(files)]
        Path("labels.csv").write_text("\n".join(["path,label", *rows]))
        warplab.prepare("labels.csv", "data", config)
        warplab.pretrain("data", "encoder", config)
        warplab.transfer("encoder", "data", "classifier", config)
        (registration,) = warplab.register("classifier", "data")
    assert registration.champion == 2 and registration.images == 90
    assert "Against version 1, on 90 images" in registration.reason


def test_study_on_noise_reports_no_significant_improvement(project, make_config):
    config = make_config({"data.val_fraction": 0.2, "pretrain.method": "warp", "tune.prune": False})
    warplab.prepare(write_noise_table(100), "data", config)
    study = warplab.tune("data", "study", config, trials=8)
    assert study.metrics["interval"]["low"] < 50
    assert "not statistically significant" in format_summary(
        [study]
    ) and "better" not in format_summary([study])
    registrations = warplab.register(sorted(Path("study/trials").iterdir()), "data")
    assert max(registration.interval[0] for registration in registrations) < 50


def test_test_split_image_with_near_duplicate_in_train_split_is_not_scored(make_config, pretrained):
    for index, file in enumerate(sorted(Path(write_noise_table(120)).parent.glob("*.png"))):
        for split in ("train", "test") if index % 4 == 0 else [("train", "test")[index % 2]]:
            (directory := Path("source", split, "abc"[index % 3])).mkdir(
                parents=True, exist_ok=True
            )
            Image.open(file).resize((32, 32) if split == "test" else (16, 16)).save(
                directory / file.name
            )
    data = warplab.prepare("source", "data", make_config(AUTO_SETTINGS | {"data.size": 16}))
    scores = warplab.transfer(
        pretrained.folder, "data", "classifier", make_config(AUTO_SETTINGS)
    ).scores
    assert (len(data.test), scores.get_headline().image_count) == (90, 60)


def test_model_is_not_scored_at_mismatched_resolution(project, make_config, shapes_directory):
    for file in shapes_directory.glob("*/*"):
        (directory := Path("large", file.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((32, 32)).save(directory / file.name)
    for size in (32, 16):
        warplab.prepare(
            "large", f"data{size}", config := make_config(NO_NEAR_DUPLICATES | {"data.size": size})
        )
        warplab.pretrain(f"data{size}", f"encoder{size}", config)
        run = warplab.transfer(f"encoder{size}", f"data{size}", f"classifier{size}", config)
        registrations = warplab.register([f"encoder{size}", run.folder], f"data{size}")
    assert registrations[0].champion == 1 and "it needs 32 px" in format_registrations(
        registrations, Path("data16")
    )
    # The classifier's stored predictions for these validation images were made at its own size.
    (large_registration,) = warplab.register("classifier32", "data16")
    assert large_registration.score == warplab.register("classifier32", "data32")[0].score
    assert "32 px" in warplab.evaluate("encoder32", "data16", "scores", config).scores.caveats[0]


def test_export_without_provenance_is_not_scored_on_its_classes(
    project, make_config, pretrained, shapes, monkeypatch
):
    warplab.transfer(pretrained.folder, shapes.folder, "old", make_config())
    warplab.export("old", "old.safetensors")
    monkeypatch.setenv("WARPLAB_CACHE", "another-cache")
    (registration,) = warplab.register("old.safetensors", shapes.folder)
    assert registration.score is None and "no record" in registration.warning
    warplab.transfer(pretrained.folder, shapes.folder, "challenger", make_config({"seed": 1}))
    (registration,) = warplab.register("challenger", shapes.folder)
    assert (
        registration.score is not None
        and registration.champion == 2
        and "no record" in registration.reason
    )
    run = warplab.transfer("old.safetensors", shapes.folder, "new", make_config())
    assert not run.metrics and "no record of its training" in format_summary([run])


def test_provenance_includes_images_and_labels_of_all_ancestors(make_config, pretrained, shapes):
    config = make_config({"transfer.labels_per_class": 2})
    shutil.copytree(pretrained.folder, "encoder")
    warplab.transfer("encoder", shapes.folder, "classifier", config)
    warplab.pretrain(shapes.folder, "descendant", make_config({"pretrain.init": "classifier"}))
    with np.load(Path("descendant", PROVENANCE_FILE)) as record:
        assert set(record["unlabelled"]) == set(shapes.train.get_identifiers()["content"])
        assert sorted(record["labels"][record["folds"] == -1]) == sorted(2 * shapes.classes)
        selection_hashes = record["images"]["content"][record["folds"] == -2]
        assert set(selection_hashes) == set(shapes.val.get_identifiers()["content"])


def test_ten_shot_score_is_omitted_when_class_has_fewer_labels(make_config, pretrained, shapes):
    config = make_config({"subset.images": 27, "evaluate.shots": [9, 10]})
    scores = warplab.evaluate(pretrained.folder, shapes.folder, "scores", config).scores
    assert scores.list_main_probes("test") == ["knn", "linear", "knn-9shot", "linear-9shot"]
    assert "10 labels per class" in scores.caveats[0]


def test_finetuned_classifier_is_calibrated_on_noise(make_config, pretrained):
    data = warplab.prepare(write_noise_table(200), "data", make_config({"data.val_fraction": 0.3}))
    warplab.transfer(pretrained.folder, "data", "classifier", make_config(MEMORIZE_NOISE))
    assert warplab.load("classifier").predict(data.test.get_images()).max(1).mean() < 0.65


@pytest.mark.parametrize("names", ["ab", "xy"])
def test_export_derived_from_classifier_is_not_scored_on_its_training_images(
    make_config, pretrained, names
):
    warplab.prepare(
        table := Path(write_noise_table(40)), "data", config := make_config(AUTO_SETTINGS)
    )
    warplab.transfer(pretrained.folder, "data", "classifier", config)
    warplab.pretrain("data", "descendant", make_config({"pretrain.init": "classifier"}))
    warplab.export("descendant", "descendant.safetensors")
    table.write_text(
        table.read_text().replace(",a,", f",{names[0]},").replace(",b,", f",{names[1]},")
    )
    warplab.prepare(table, "data", config)
    warplab.pretrain("data", "grandchild", make_config({"pretrain.init": "descendant.safetensors"}))
    for model in ("descendant.safetensors", "grandchild"):
        assert not warplab.transfer(model, "data", "new", config).metrics


def test_images_from_training_group_are_not_scored(project, make_config, pretrained):
    header, *rows = Path(write_noise_table(80, lambda n: n % 40)).read_text().splitlines()
    for name, subset_rows in (("first", rows[:40]), ("second", rows[40:])):
        Path(f"noise/{name}.csv").write_text("\n".join([header, *subset_rows]))
        warplab.prepare(f"noise/{name}.csv", name, make_config(AUTO_SETTINGS))
    warplab.transfer(pretrained.folder, "first", "classifier", make_config(AUTO_SETTINGS))
    assert warplab.register("classifier", "second")[0].score is None

    rows = [f"{row},{'test' if n >= 70 else 'train'}" for n, row in enumerate(rows)]
    Path("noise/own.csv").write_text("\n".join([f"{header},split", *rows]))
    warplab.prepare("noise/own.csv", "own", make_config(AUTO_SETTINGS))
    scores = warplab.evaluate(pretrained.folder, "own", "scores", make_config()).scores
    assert scores.split == "cv" and "10 of 10 test images" in scores.caveats[0]


@pytest.mark.parametrize(
    ("minority_count", "expected_text"), [(1, "It has no score"), (3, "majority class (9")]
)
def test_summary_flags_majority_class_imbalance(
    make_config, pretrained, minority_count, expected_text
):
    table = Path(write_noise_table(40))
    table.write_text(table.read_text().replace(",b,", ",a,", 20 - minority_count))
    warplab.prepare(table, "data", make_config(AUTO_SETTINGS))
    assert expected_text in format_summary(
        [warplab.transfer(pretrained.folder, "data", "out", make_config(AUTO_SETTINGS))]
    )


def test_variants_that_were_scored_on_other_images_are_not_ranked(make_config):
    warplab.prepare(write_noise_table(40), "data", make_config(AUTO_SETTINGS))
    grid = {"seeds": [0], "grid": {"transfer.labels_per_class": [1, 3, None]}}
    text = format_summary(
        [warplab.ablate("data", "out", make_config(AUTO_SETTINGS | {"ablate": grid}))]
    )
    assert "evaluated on different images" in text and "accuracy in %" in text


def test_champion_with_different_bands_is_not_replaced(project, make_config, shapes_directory):
    for index, bands in enumerate(([1, 2], None)):
        config = make_config(NO_NEAR_DUPLICATES | {"data.bands": bands, "transfer.mode": "linear"})
        warplab.prepare(shapes_directory, f"data{index}", config)
        warplab.pretrain(f"data{index}", f"encoder{index}", config)
        warplab.transfer(f"encoder{index}", f"data{index}", f"run{index}", config)
        warplab.register(f"run{index}", f"data{index}")
    champion = warplab.load("models:/warplab-shapes-classifier@champion")
    assert champion.spec.preprocessing.bands == (1, 2)
