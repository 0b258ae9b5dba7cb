"""The champion classifier follows the current classes and labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warplab
from warplab.api.reports import write_report
from warplab.core.runs import WEIGHTS
from warplab.integrations.mlflow.result import format_registrations

CHAMPION = "models:/warplab-images-classifier@champion"
COLORS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
THREE_CLASSES = ("red", "green", "blue")
SWAP = {"red": "green", "green": "red"}
NO_SPLITS = {"data.val_fraction": 0, "data.test_fraction": 0}


class LabelingProject:
    """Tinted noise images, whose labels change between runs of prepare, transfer and register."""

    def __init__(self, encoder, make_config, seed=0):
        self.encoder, self.make_config = encoder, make_config
        self.random = np.random.default_rng(seed)
        self.labels, self.colors, self.file_count = {}, {}, 0
        self.replaced_names = []
        Path("images").mkdir()

    def create_name(self):
        self.file_count += 1
        return f"{self.file_count}.png"

    def write_image(self, name, color):
        noise = self.random.integers(0, 110, (8, 8, 3)) + 140 * np.array(COLORS[color])
        Image.fromarray(noise.astype(np.uint8)).resize((16, 16)).save(f"images/{name}")
        self.colors[name] = color

    def add_labels(self, count, colors=THREE_CLASSES, mistakes=None):
        """Add `count` labeled images of each color, and return their names."""
        names = [self.create_name() for _ in range(count * len(colors))]
        for name, color in zip(names, colors * count, strict=True):
            self.write_image(name, color)
            self.labels[name] = (mistakes or {}).get(color, color)
        return names

    def withdraw_labels(self, names):
        self.labels = {name: label for name, label in self.labels.items() if name not in names}

    def run_pipeline(self, **settings):
        replaced = dict.fromkeys(self.replaced_names, "yes")
        rows = [f"{n},{self.labels.get(n, '')},{replaced.get(n, '')}" for n in self.colors]
        Path("images/labels.csv").write_text("\n".join(["path,label,image_changed", *rows]))
        linear = {"mode": "linear", "control": False} | settings
        config = self.make_config(NO_SPLITS | {"transfer": linear})
        warplab.prepare("images/labels.csv", "data", config)
        warplab.transfer(self.encoder, "data", "classifier", config)
        return warplab.register("classifier", "data")[0]


@pytest.fixture
def labeling(project, pretrained, make_config):
    """A project whose champion, version 1, has 6 correct labels of each of three classes."""
    labeling = LabelingProject(pretrained.folder, make_config)
    labeling.add_labels(6)
    assert labeling.run_pipeline().champion == 1
    return labeling


def test_round_with_swapped_classes_blocks_promotion_until_corrected(labeling):
    names = labeling.add_labels(6, mistakes=SWAP)
    blocked = labeling.run_pipeline()
    assert (blocked.version, blocked.champion) == (2, 1)
    for text in (
        format_registrations([blocked], Path("data")),
        write_report("classifier", "report.html")[1],
    ):
        message = " ".join(text.split())
        assert "6 images labelled 'green' would be 'red'" in message
        assert "6 images labelled 'red' would be 'green'" in message

    labeling.add_labels(12)
    assert labeling.run_pipeline().champion == 1

    labeling.labels |= {name: labeling.colors[name] for name in names}
    corrected = labeling.run_pipeline()
    assert (corrected.champion, corrected.warning) == (4, "")
    assert "contradict" not in write_report("classifier", "report.html")[1]


def test_previous_champion_is_restored_when_accepted_round_is_withdrawn(labeling):
    first_weights = Path("classifier", WEIGHTS).read_bytes()
    names = labeling.add_labels(6, mistakes=SWAP)
    blocked = labeling.run_pipeline()
    assert warplab.register(blocked.uri, "data", accept_labels=True)[0].champion == 2

    for name in names:
        Path("images", name).unlink()
        del labeling.colors[name]
    restored = labeling.run_pipeline()
    assert restored.champion == 1 and "18 outdated labels" in restored.reason
    assert (warplab.pull(CHAMPION, "pulled").folder / WEIGHTS).read_bytes() == first_weights


def test_swapping_two_classes_in_existing_labels_blocks_promotion(labeling):
    labeling.labels = {name: SWAP.get(label, label) for name, label in labeling.labels.items()}
    blocked = labeling.run_pipeline()
    assert blocked.champion == 1 and "6 images labelled 'red' would be 'green'" in blocked.warning


def test_swapped_round_blocks_promotion_when_combined_with_correct_round(labeling):
    labeling.add_labels(4)
    labeling.run_pipeline()
    labeling.add_labels(10)
    labeling.add_labels(10, mistakes=SWAP)
    blocked = labeling.run_pipeline()
    assert blocked.champion == 2 and "10 images labelled 'red' would be 'green'" in blocked.warning


def test_bulk_correction_that_makes_labels_consistent_is_promoted(labeling):
    names = labeling.add_labels(6, mistakes=SWAP)
    assert (
        warplab.register(labeling.run_pipeline().uri, "data", accept_labels=True)[0].champion == 2
    )
    labeling.labels |= {name: labeling.colors[name] for name in names}
    assert labeling.run_pipeline().champion == 3


def test_pinned_champion_is_not_reported_as_outscored_on_swapped_labels(labeling):
    warplab.register("classifier", "data", promote=True)
    labeling.add_labels(6, mistakes=SWAP)
    blocked = labeling.run_pipeline()
    assert not blocked.held_back and "contradict" in blocked.warning


def test_scores_decide_on_a_dataset_that_neither_classifier_was_trained_on(labeling):
    shutil.move("classifier", "accurate")
    rotation = {"red": "green", "green": "blue", "blue": "red"}
    for mistakes, count in ((rotation, 2), (None, 10)):
        labeling.labels = {}
        labeling.add_labels(count, mistakes=mistakes)
        labeling.run_pipeline()
        shutil.move("classifier", f"fitted-to-{count}")
    registrations = warplab.register(["accurate", "fitted-to-2"], "data", name="holdout")
    assert registrations[0].champion == registrations[0].version


def test_a_renamed_class_is_no_contradiction(labeling):
    labeling.labels = {name: label.replace("red", "rot") for name, label in labeling.labels.items()}
    assert labeling.run_pipeline().champion == 2


def test_a_withdrawn_class_is_no_longer_predicted(labeling):
    labeling.withdraw_labels([name for name, label in labeling.labels.items() if label == "blue"])
    assert "predicts the removed classes 'blue'" in labeling.run_pipeline().reason
    assert warplab.load(CHAMPION).spec.classes == ["green", "red"]


def test_a_new_class_is_served_although_it_lowers_the_accuracy(labeling):
    labeling.add_labels(2, ("red", "green", "blue"), dict.fromkeys(COLORS, "other"))
    labeling.encoder = warplab.pretrain("data", "retrained", labeling.make_config()).folder
    assert "lacks the classes 'other'" in labeling.run_pipeline().reason
    assert "other" in warplab.load(CHAMPION).spec.classes


def test_classifier_trained_on_all_labels_replaces_one_trained_on_subset(labeling):
    shutil.move("classifier", "complete")
    subset = labeling.run_pipeline(labels_per_class=3)
    assert subset.champion == 1
    warplab.register("classifier", "data", name="subset-first")
    assert warplab.register("complete", "data", name="subset-first")[0].champion == 2


def test_manually_promoted_champion_is_kept_with_warning(labeling):
    warplab.register("classifier", "data", promote=True)
    labeling.add_labels(3, ("yellow",))
    registration = labeling.run_pipeline()
    assert registration.champion == 1 and "lacks the classes 'yellow'" in registration.warning


def test_withdrawing_all_labels_warns_that_the_champion_is_still_served(labeling, capsys):
    Path("images/labels.csv").unlink()
    warplab.prepare("images", "data", labeling.make_config())
    warplab.register(labeling.encoder, "data")
    assert f"{CHAMPION} was trained on labels that the dataset no longer" in capsys.readouterr().err


def apply_random_change(labeling, change):
    random, names = labeling.random, list(labeling.labels)
    name, colors = str(random.choice(names)), tuple(sorted({*labeling.labels.values()}))
    if change == "add labels":
        labeling.add_labels(int(random.integers(1, 4)), colors)
    elif change == "add a class":
        labeling.add_labels(3, tuple(color for color in COLORS if color not in colors))
    elif change == "correct a label":
        labeling.labels[name] = str(random.choice([*sorted({*colors} - {labeling.labels[name]})]))
    elif change == "withdraw labels":
        labeling.withdraw_labels(random.choice(names, 2).tolist())
    elif change == "withdraw a class":
        labeling.withdraw_labels([n for n in names if labeling.labels[n] == labeling.labels[name]])
    elif change == "add images":
        for color in colors:
            labeling.write_image(labeling.create_name(), color)
    elif change == "rename an image":
        Path("images", name).rename(f"images/{(new_name := labeling.create_name())}")
        labeling.colors[new_name] = labeling.colors.pop(name)
        labeling.labels[new_name] = labeling.labels.pop(name)
    elif change == "replace an image":
        labeling.write_image(name, labeling.colors[name])
        labeling.replaced_names.append(name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_the_champion_has_the_current_labels_after_any_rounds(
    project, pretrained, make_config, seed
):
    labeling = LabelingProject(pretrained.folder, make_config, seed)
    labeling.add_labels(5)
    labeling.run_pipeline()
    changes = [
        *("add labels", "add a class", "correct a label", "withdraw labels", "withdraw a class"),
        *("add images", "rename an image", "replace an image"),
        *("add labels", "correct a label", "withdraw labels", "replace an image"),
    ]
    for change in labeling.random.permutation(changes):
        apply_random_change(labeling, change)
        assert labeling.run_pipeline().warning == "", change

        champion = warplab.pull(CHAMPION, "champion").folder
        assert warplab.load(champion).spec.classes == sorted({*labeling.labels.values()}), change
        with np.load(champion / "learnt.npz") as record:
            trained = record["folds"] != -2
            contents, labels = record["images"]["content"][trained], record["labels"][trained]
        train = warplab.prepare("images/labels.csv", "current", make_config(NO_SPLITS)).train
        paths = dict(
            zip(train.get_identifiers()["content"].tolist(), train.get_paths(), strict=True)
        )
        trained_labels = {paths.get(c): label for c, label in zip(contents, labels, strict=True)}
        assert trained_labels == labeling.labels, change
