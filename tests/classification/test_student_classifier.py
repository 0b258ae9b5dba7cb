"""`transfer` with a teacher classifier, and a student's training provenance."""

from pathlib import Path

import numpy as np
import pytest
import torch

import warplab
from warplab.classification.pseudo_labeling import (
    CONSERVATIVE_SCORE_CAVEAT,
    NEW_LABELS_CAVEAT,
)
from warplab.classification.teacher import TeacherClassifier
from warplab.data.dataset import Dataset
from warplab.models.resolver import ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.models.transforms.geometry import apply_shift_and_flip
from warplab.reporting.text_report import format_summary


def make_distil_config(make_config, teacher, **overrides):
    settings = {"pretrain.method": "distil", "methods.distil.teacher": teacher and str(teacher)}
    return make_config(settings | overrides)


def prepare_color_dataset(name, make_labels, make_config, **overrides):
    """Return a dataset of 150 noisy images in three colors, and their true labels.

    `make_labels` maps the true labels to the labels that are stored.
    """
    rng, true_labels = np.random.default_rng(0), np.arange(150) % 3
    images = rng.integers(0, 150, (150, 16, 16, 3)) + 100 * np.eye(3)[true_labels][:, None, None]
    np.savez(f"{name}.npz", images=images.astype(np.uint8), labels=make_labels(true_labels))
    no_holdout = {"data.val_fraction": 0, "data.test_fraction": 0}
    return warplab.prepare(f"{name}.npz", name, make_config(no_holdout | overrides)), true_labels


def keep_first_labels(true_labels, count=18):
    return np.where(np.arange(len(true_labels)) < count, true_labels, -1)


@pytest.fixture
def train_student(make_config, foundation, pretrained):
    def run_transfer(data, **overrides):
        teacher_config = make_config({"transfer.mode": "linear", "transfer.control": False})
        if not Path("teacher").exists():
            warplab.transfer(foundation, data.folder, "teacher", teacher_config)
        settings = {"transfer.teacher": "teacher", "transfer.mode": "auto", "transfer.epochs": 10}
        settings["pretrain.foundation"] = foundation
        return warplab.transfer(
            pretrained.folder, data.folder, "student", make_config(settings | overrides)
        )

    return run_transfer


def test_teacher_training_labels_are_excluded_from_student_evaluation(make_config, pretrained):
    data, _ = prepare_color_dataset("data", keep_first_labels, make_config)
    warplab.transfer(pretrained.folder, "data", "teacher", make_config({"transfer.control": False}))
    student = warplab.pretrain("data", "student", make_distil_config(make_config, "teacher"))
    provenance = TrainingProvenance.from_model(ModelResolver()(student.folder), data)
    assert not provenance.get_unseen_mask(data.train, data).any()


def test_student_learns_classes_from_pseudo_labels(make_config, train_student):
    data, true_labels = prepare_color_dataset("data", keep_first_labels, make_config)
    run = train_student(data)
    images = np.load("data.npz")["images"]
    assert (warplab.load(run.folder).predict(images).argmax(1) == true_labels).mean() > 0.95
    assert run.scores.get_headline().value == run.scores.get_headline("teacher").value == 100
    assert CONSERVATIVE_SCORE_CAVEAT in run.scores.caveats
    student_cost, teacher_cost = (run.scores.details.costs[name] for name in ("own", "teacher"))
    assert student_cost.size_bytes < teacher_cost.size_bytes and student_cost.latency_ms > 0
    assert "126 unlabelled images with pseudo-labels from the teacher" in " ".join(
        format_summary([run]).split()
    )
    (registered,) = warplab.register(run.folder, "data", config=make_config())
    assert (registered.score, registered.images) == (100, 18)


def test_student_score_excludes_gain_from_memorized_labels(make_config, train_student):
    random_labels = np.random.default_rng(1).permutation(np.arange(150) % 3)
    data, _ = prepare_color_dataset(
        "data", lambda _: keep_first_labels(random_labels, 45), make_config
    )
    scores = train_student(data).scores
    student_score, teacher_score = scores.get_headline(), scores.get_headline("teacher")
    assert (
        student_score.image_count == 45
        and (student_score.outcomes <= teacher_score.outcomes).all()
        and student_score.value < 55
    )


def test_pseudo_labeled_images_are_excluded_from_student_evaluation(
    make_config, train_student, foundation
):
    before, _ = prepare_color_dataset("before", keep_first_labels, make_config)
    encoder = warplab.pretrain("before", "encoder", make_distil_config(make_config, foundation))
    after, _ = prepare_color_dataset("after", lambda true_labels: true_labels, make_config)
    for run in (encoder, train_student(before)):
        provenance = TrainingProvenance.from_model(ModelResolver()(run.folder), after)
        assert (
            len(provenance.pseudo_labeled_hashes) == 126
        )  # excludes 18 labeled and 6 reserved for evaluation
        (registered,) = warplab.register(run.folder, "after", config=make_config())
        assert registered.images == 18 + 6


def test_student_training_excludes_labels_grouped_with_evaluation_images(
    make_config, train_student
):
    train_student(
        prepare_color_dataset(
            "before", lambda true_labels: keep_first_labels(true_labels, 12), make_config
        )[0]
    )
    data, _ = prepare_color_dataset(
        "after", lambda true_labels: keep_first_labels(true_labels, 36), make_config
    )
    identities = np.load("after/train/identities.npy")
    new_indices = np.arange(12, 36)
    identities["unit"][new_indices[12:]] = identities["unit"][new_indices[:12]]
    identities["chosen"][new_indices[12:]] = True
    np.save("after/train/identities.npy", identities)
    assert train_student(data).scores.details.label_count == 12


def test_labels_added_after_teacher_training_also_evaluate_teacher(make_config, train_student):
    train_student(prepare_color_dataset("before", keep_first_labels, make_config)[0])
    scores = train_student(
        prepare_color_dataset(
            "after", lambda true_labels: keep_first_labels(true_labels, 30), make_config
        )[0]
    ).scores
    assert scores.get_headline("teacher").image_count == 30 and scores.details.label_count == 18
    assert NEW_LABELS_CAVEAT.format(12) in scores.caveats


def test_test_images_in_teacher_training_set_are_excluded(make_config, train_student):
    train_student(prepare_color_dataset("before", keep_first_labels, make_config)[0])
    data, _ = prepare_color_dataset(
        "after",
        lambda true_labels: keep_first_labels(true_labels, 60),
        make_config,
        **{"data.test_fraction": 0.4},
    )
    train_hashes = Dataset.open(Path("before")).train.get_identifiers()["content"]
    unseen_count = int((~np.isin(data.test.get_identifiers()["content"], train_hashes)).sum())
    scores = train_student(data).scores
    assert (
        scores.get_headline().image_count
        == scores.get_headline("foundation").image_count
        == unseen_count
        < len(data.test)
    )


def test_invalid_teacher_configuration_raises_descriptive_error(
    shapes, make_config, train_student, foundation
):
    data, _ = prepare_color_dataset("data", keep_first_labels, make_config)
    for overrides, message in (
        ({"transfer.teacher": foundation}, "not a classifier"),
        ({"transfer.mode": "linear"}, "set transfer.mode=auto"),
        ({"transfer.unlabelled": 0}, "no unlabelled images"),
    ):
        with pytest.raises(warplab.WarplabError, match=message):
            train_student(data, **overrides)
    with pytest.raises(warplab.WarplabError, match="has the class 0"):
        train_student(shapes)


def test_rotation_augmentation_requires_rotation_invariant_classes(
    make_config, train_student, monkeypatch
):
    data, _ = prepare_color_dataset("data", keep_first_labels, make_config)
    assert train_student(data).record.resolved_settings["turns"]
    teacher = TeacherClassifier(warplab.load("teacher"), TrainingProvenance(), data)
    monkeypatch.setattr(
        TeacherClassifier,
        "predict_labels",
        lambda _, samples: samples.get_images()[:, 0, 0, 0] // 80,
    )
    assert not teacher.is_rotation_invariant(data.unlabeled)


def test_rotation_augmentation_uses_multiples_of_90_degrees():
    image = torch.rand(1, 1, 8, 8)
    views = apply_shift_and_flip(image.repeat(64, 1, 1, 1), 0, False, use_rotations=True)
    rotations = torch.cat([image.rot90(count, (2, 3)) for count in range(4)])
    errors = (views[:, None] - rotations).abs().flatten(2).amax(2)
    assert errors.amin(1).max() < 1e-5 and len(errors.argmin(1).unique()) == 4
