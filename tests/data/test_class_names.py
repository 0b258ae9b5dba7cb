"""What `prepare` makes of `data.class_names`."""

import json
from pathlib import Path

import numpy as np
import pytest

import warplab
from warplab.core.errors import WarplabError

NAMES = ["dog", "type 10", "cat", "type 2"]
SORTED_NAMES = ["cat", "dog", "type 2", "type 10"]
DESCRIBED_NAMES = {"free": "a tile without defects", "crack": None}


def get_label_names(data):
    return [data.classes[label] for label in data.train.labels]


@pytest.mark.parametrize("labeled_names", [[], ["dog"], ["dog", "type 10"], NAMES])
def test_class_order_is_independent_of_the_labels(labeled_names, write_images, run_prepare):
    source = write_images("a.png", "b.png", *(f"{name}/a.png" for name in labeled_names))
    data = run_prepare(source, class_names=NAMES)
    assert data.classes == SORTED_NAMES
    assert set(get_label_names(data)) == set(data.labeled_classes) == set(labeled_names)


def test_names_of_the_labels_change_no_hash(write_images, run_prepare):
    source = write_images("free/a.png", "crack/a.png")
    plain = run_prepare(source)
    for names in (["free", "crack"], {"free": None, "crack": ""}):
        data = run_prepare(source, class_names=names)
        assert (data.key, data.class_descriptions) == (plain.key, {})
        assert "class_descriptions" not in json.loads((data.folder / "dataset.json").read_text())


def test_description_changes_the_cache_key_and_no_other_hash(write_images, run_prepare):
    source = write_images("free/a.png", "crack/a.png")
    datasets = [
        run_prepare(source, class_names={"free": text, "crack": None})
        for text in (None, "intact", "smooth")
    ]
    assert datasets[1].class_descriptions == {"free": "intact"}
    assert len({data.key for data in datasets}) == 3
    assert len({(data.info.hash, data.info.image_hashes.all) for data in datasets}) == 1


def test_summary_lists_classes_without_labels(write_images, run_prepare, capsys):
    run_prepare(write_images("a.png", "b.png"), class_names=DESCRIBED_NAMES)
    log = capsys.readouterr().err
    assert "2 unlabeled; 2 classes, no labels;" in log
    assert "Classes with no labelled image: 2 ('crack', 'free')." in log


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("dgo", r"dgo/a.png has the label 'dgo'.*closest is 'dog'.*add it.*under unlabeled/"),
        ("DOG", "closest is 'dog'"),
        ("1", "use descriptions"),
    ],
)
def test_unknown_source_label_is_rejected(label, message, write_images, run_prepare):
    with pytest.raises(WarplabError, match=message):
        run_prepare(write_images("cat/a.png", f"{label}/a.png"), class_names=NAMES)


def test_unknown_table_label_is_rejected_with_its_line(write_images, run_prepare):
    Path("labels.csv").write_text("path,label\na.png,\nb.png,cats\n")
    with pytest.raises(WarplabError, match=r"Line 3 of .*labels.csv has the label 'cats'.*'cat'"):
        run_prepare(write_images("a.png", "b.png"), class_names=NAMES, labels="labels.csv")


def test_first_table_label_is_kept(write_images, run_prepare, capsys):
    Path("labels.csv").write_text("path,label\nimages/a.png,dog\n")
    source = write_images("images/a.png", "images/b.png")
    data = run_prepare(source, class_names=NAMES, labels="labels.csv")
    assert get_label_names(data) == get_label_names(run_prepare(data.folder)) == ["dog"]
    assert "typos" not in capsys.readouterr().err


def test_table_can_correct_an_unknown_source_label(write_images, run_prepare):
    Path("labels.csv").write_text("path,label\ndgo/a.png,dog\n")
    source = write_images("cat/a.png", "dgo/a.png")
    data = run_prepare(source, class_names=NAMES, labels="labels.csv")
    assert get_label_names(data) == ["cat", "dog"]


def test_prepared_source_keeps_its_classes_unless_they_are_set(write_images, run_prepare):
    first = run_prepare(write_images("a.png", "b.png"), class_names=DESCRIBED_NAMES)
    copy = run_prepare(first.folder)
    assert copy.classes == ["crack", "free"]
    assert copy.class_descriptions == {"free": "a tile without defects"}
    renamed = run_prepare(first.folder, class_names=["blowhole", "free"])
    assert (renamed.classes, renamed.class_descriptions) == (["free", "blowhole"], {})


@pytest.mark.parametrize(
    ("labels", "names", "expected_classes", "expected_labels"),
    [
        ([1, 0, -1], ["dog", "cat", "ant"], ["dog", "cat", "ant"], ["cat", "dog"]),
        ([-1, -1, -1], ["dog", "cat"], ["dog", "cat"], []),
        (np.array([1, 0, np.nan]), DESCRIBED_NAMES, ["free", "crack"], ["crack", "free"]),
        ([1, 2, None], [3, 2, 1], ["1", "2", "3"], ["1", "2"]),
        (["dog", "cat", None], NAMES, SORTED_NAMES, ["dog", "cat"]),
        (None, NAMES, SORTED_NAMES, []),
    ],
)
def test_in_memory_labels_refer_to_class_names(
    labels, names, expected_classes, expected_labels, create_noise, run_prepare
):
    data = run_prepare((create_noise(3, 16, 16, 3), labels), class_names=names)
    assert (data.classes, get_label_names(data)) == (expected_classes, expected_labels)


def test_dataset_labels_index_its_own_classes_first(create_noise, run_prepare):
    class ListDataset(list):
        classes = ()

    dataset = ListDataset(zip(create_noise(2, 16, 16, 3), [0, 1], strict=True))
    assert run_prepare(dataset, class_names=NAMES).labeled_classes == ["dog", "type 10"]
    dataset.classes = ["type 2", "cat"]
    data = run_prepare(dataset, class_names=NAMES)
    assert data.classes == ["type 2", "cat", "dog", "type 10"]
    assert get_label_names(data) == ["type 2", "cat"]


def test_integer_label_beyond_class_names_is_rejected(create_noise, run_prepare):
    with pytest.raises(WarplabError, match="is 2, but there are 2 class names"):
        run_prepare((create_noise(2, 16, 16, 3), [1, 2]), class_names=["cat", "dog"])


def test_classes_without_labels_change_no_split(create_noise, capsys):
    source = create_noise(500, 16, 16, 3), ["type 0", "type 1"] * 250
    expected = warplab.prepare(source, "plain").info.image_hashes.held_out
    assert expected
    names = {"data.class_names": [f"type {index}" for index in range(40)]}
    for fractions in ({}, {"data.val_fraction": 0.1, "data.test_fraction": 0.2}):
        data = warplab.prepare(source, "data", warplab.load_config(names | fractions))
        assert data.info.image_hashes.held_out == expected
    assert "reassigned" not in capsys.readouterr().err
