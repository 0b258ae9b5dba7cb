"""Active learning with `suggest`, and which jobs rerun after new labels are added."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from image_factories import encode_image, write_files
from PIL import Image

import warplab
from warplab.core.errors import WarplabError
from warplab.data.duplicates import is_reserved
from warplab.labeling.active_learning import select_by_facility_location, select_missing_classes
from warplab.models.encoder import Encoder

AUTO_SETTINGS = {"data.val_fraction": "auto", "data.test_fraction": "auto", "transfer.mode": "auto"}
CLUSTER_SIZES = [300, 150, 80, 40, 20, 20]
EMPTY_INDICES = np.empty(0, np.int64)


def read_rows(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


def fill_labels(file):
    """Label each row of `file` with the name of its image's directory."""
    lines = [f"{row['path']},{Path(row['path']).parent.name}" for row in read_rows(file)]
    Path(file).write_text("\n".join(["path,label", *lines]))


def test_facility_location_covers_all_classes(create_clusters):
    features, labels = create_clusters(CLUSTER_SIZES)
    selected = select_by_facility_location(
        features, EMPTY_INDICES, EMPTY_INDICES, np.arange(610), 6
    )
    assert len({*labels[selected]}) == 6


def test_facility_location_skips_labeled_and_pending_classes(create_clusters):
    features, labels = create_clusters(CLUSTER_SIZES)
    features, labels = torch.cat([features[[0, 300]], features]), np.append([0, 1], labels)
    selected = select_by_facility_location(
        features, labels[:2], np.array([460]), np.arange(2, 612), 4
    )
    assert {*labels[selected[:2]]} < {3, 4, 5} <= {*labels[selected]}


def test_uncertain_predictions_attract_the_selection(create_clusters):
    features, labels = create_clusters([100, 60])
    probabilities = torch.tensor([[1.0, 0.0], [0.5, 0.5]])[labels]
    arguments = features, EMPTY_INDICES, EMPTY_INDICES, np.arange(160), 1
    assert labels[select_by_facility_location(*arguments)] == [0]
    assert labels[select_by_facility_location(*arguments, probabilities)] == [1]


def test_missing_class_gets_its_likeliest_candidate_even_if_never_predicted():
    probabilities = torch.tensor([[5, 1, 4], [6, 3, 1], [7, 1, 2], [1, 9, 0]]) / 10
    covered_classes, candidates = np.array([0]), np.array([1, 2, 3])
    assert select_missing_classes(probabilities, covered_classes, candidates, 5).tolist() == [3, 2]
    assert select_missing_classes(probabilities, covered_classes, candidates, 1).tolist() == [3]
    assert not len(select_missing_classes(probabilities, np.arange(3), candidates, 5))


def test_classifier_without_labels_gets_a_suggestion_for_each_class(unlabeled_dataset, pretrained):
    encoder = warplab.load(pretrained.folder)
    classifier = Encoder(replace(encoder.spec, classes=["a", "b", "c"]), encoder.backbone)
    images = unlabeled_dataset.unlabeled
    features = torch.from_numpy(encoder.embed(images.get_images()))
    # Classes b and c each have only the two images that are extreme along a feature.
    axis = features.std(0).argmax()
    values = features[~is_reserved(images.get_identifiers()["content"]), axis].sort().values
    weight = torch.zeros(3, features.shape[1])
    weight[1:, axis] = torch.tensor([1.0, -1.0])
    bias = torch.tensor([0, -values[-3:-1].mean(), values[1:3].mean()])
    classifier.head.load_state_dict({"weight": weight, "bias": bias})
    Path("classifier").mkdir()
    classifier.save(Path("classifier"))
    (model_file,) = Path("classifier").glob("*.safetensors")
    paths = warplab.suggest(model_file, "data", 3, "a.csv", random=0).paths
    assert {*classifier.classify([Path("images", path) for path in paths])} == {"a", "b", "c"}


def test_default_random_sample_grows_to_most_labels(pretrained, capsys):
    pixels = np.random.default_rng(0).integers(0, 256, (400, 16, 16, 3), np.uint8)
    write_files(
        "images", {f"{i}.png": encode_image(image, "PNG") for i, image in enumerate(pixels)}
    )
    data, random_counts = warplab.prepare("images", "data"), []
    for index, count in enumerate((20, 30, 50)):
        suggestions = warplab.suggest(pretrained.folder, "data", count, f"labels/{index}.csv")
        rows = [f"{path},{'ab'[row % 2]}" for row, path in enumerate(suggestions.paths)]
        suggestions.out.write_text("\n".join(["path,label", *rows]))
        data = warplab.prepare("images", "data", labels="labels")
        random_counts.append(int((~data.train.get_actively_selected_mask()).sum()))
    assert random_counts == [5, 35, 70]
    assert sum(warplab.suggest(pretrained.folder, "data", 100, "a.csv", random=1).random) < 100
    assert "reserved for evaluation" in capsys.readouterr().err


def test_two_labeling_rounds_reuse_encoder_and_evaluate_only_random_sample(
    unlabeled_dataset, make_config
):
    config, random_paths = make_config(AUTO_SETTINGS), []
    encoder = warplab.pretrain("data", "encoder", config)
    for round_number in (1, 2):
        table = f"labels/{round_number}.csv"
        suggestions = warplab.suggest("encoder", "data", 32, table, random=0.25)
        assert read_rows(table) == [{"path": path, "label": ""} for path in suggestions.paths]
        assert suggestions.page.read_text().count("<img") == 32 and sum(suggestions.random) == 8
        random_paths += np.array(suggestions.paths)[suggestions.random].tolist()
        fill_labels(table)
        data = warplab.prepare("images", "data", labels="labels")
        assert len(data.train) == 32 * round_number
        assert {*data.train.select(~data.train.get_actively_selected_mask()).get_paths()} == {
            *random_paths
        }
        assert warplab.pretrain("data", "encoder", config).record.id == encoder.record.id
        classifier = warplab.transfer("encoder", "data", "classifier", config)
        (version,) = warplab.register("classifier", "data", config=config)
        assert classifier.scores.get_headline().image_count == version.images == len(random_paths)
        assert version.champion == round_number
    assert "Version 1 lacks 32 of the current training labels." in version.reason
    assert "of 56 unlabelled images" in version.reason
    (older,) = warplab.register(f"models:/{version.name}/1", "data", config=config)
    assert older.champion == 2 and older.images <= len(random_paths)
    assert (
        warplab.evaluate("encoder", "data", "scores", config).scores.get_headline().image_count
        == 16
    )

    Image.new("RGB", (16, 16), "red").save("images/unlabeled/new.png")
    warplab.prepare("images", "data", labels="labels")
    assert warplab.pretrain("data", "encoder", config).record.id != encoder.record.id


def test_first_test_split_reuses_encoder_and_reports_data_leakage(
    unlabeled_dataset, make_config, shapes_directory
):
    warplab.prepare("images", "data", make_config())
    first_run_id = warplab.pretrain("data", "encoder", make_config()).record.id
    data = warplab.prepare(shapes_directory, "data", make_config())
    assert warplab.pretrain("data", "encoder", make_config()).record.id == first_run_id
    caveats = warplab.evaluate("encoder", "data", "scores", make_config()).scores.caveats
    assert f"was trained on {len(data.val) + len(data.test)} of the held-out" in caveats[0]
    warplab.prepare(shapes_directory, "data", make_config({"data.test_fraction": 0.3}))
    assert warplab.pretrain("data", "encoder", make_config()).record.id != first_run_id


def test_table_with_labels_is_never_overwritten(unlabeled_dataset, pretrained):
    for _ in range(2):
        warplab.suggest(pretrained.folder, "data", 5, "a.csv")
    fill_labels("a.csv")
    with pytest.raises(WarplabError, match="may contain labels"):
        warplab.suggest(pretrained.folder, "data", 5, "a.csv")
    assert all(row["label"] for row in read_rows("a.csv"))


def test_count_is_limited_to_distinct_unlabeled_images(unlabeled_dataset, pretrained, capsys):
    shutil.copy("images/unlabeled/box/0.png", "images/unlabeled/twin.png")
    warplab.prepare("images", "data")
    assert len({*warplab.suggest(pretrained.folder, "data", 500, "a.csv").paths}) == 120
    assert "only 120 distinct unlabelled images" in capsys.readouterr().err


def test_fully_labeled_dataset_is_rejected(shapes, pretrained):
    with pytest.raises(WarplabError, match="none to suggest"):
        warplab.suggest(pretrained.folder, shapes.folder, 5, "a.csv")


@pytest.mark.parametrize(
    ("count", "random_fraction", "message"),
    [(0, None, "--count must be from 1"), (5, 1.5, "--random must be a fraction")],
)
def test_option_out_of_range_is_rejected(shapes, pretrained, count, random_fraction, message):
    with pytest.raises(WarplabError, match=message):
        warplab.suggest(pretrained.folder, shapes.folder, count, "a.csv", random=random_fraction)
