"""A classifier on several encoders, and one from class names, on tiny random models."""

import io
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from image_text_fixtures import write_tiny_image_text_model
from PIL import Image, ImageDraw

import warplab
from warplab.core.config.extra_encoder import IMAGE_TEXT_MODEL, get_automatic_extra_encoder
from warplab.core.config.loading import apply_overrides, load_recipe_layers
from warplab.core.errors import WeightsUnavailableError
from warplab.data.dataset import Dataset
from warplab.evaluation import feature_extraction
from warplab.models.resolver import ModelResolver

CLASSES = ["blue", "green", "red"]
LABELS = [CLASSES[index % 3] for index in range(60)]


@pytest.fixture(scope="module")
def images():
    images = np.random.default_rng(0).integers(0, 150, (60, 16, 16, 3), np.uint8)
    for index, image in enumerate(images):
        image[:, :, 2 - index % 3] += 100
    return images


@pytest.fixture(scope="module")
def config(foundation, tmp_path_factory):
    settings = {
        "tracking": False,
        "compare": ["adapt", "frozen"],
        "pretrain.foundation": foundation,
        "pretrain.epochs": 1,
        "pretrain.size": 32,
        "transfer.extra_encoder": str(write_tiny_image_text_model(tmp_path_factory.mktemp("text"))),
    }
    return apply_overrides(warplab.Config(), settings)


@pytest.fixture(scope="module")
def result(images, config, tmp_path_factory):
    labels = LABELS[:12] + [None] * 48
    return warplab.train_classifier(images, labels, tmp_path_factory.mktemp("out"), config=config)


def test_classifier_reads_all_encoders_and_reports_the_first_alone(result, images):
    assert len(result.model.spec.members) == 3 and result.classify(images) == LABELS
    costs = result.scores.details.costs
    assert costs["single_encoder"].size_bytes < costs["own"].size_bytes / 2
    assert result.scores.get_headline("single_encoder").image_count == 12
    assert "first encoder alone" in result.summary


def test_cached_member_features_equal_the_served_embedding(result, images, monkeypatch):
    monkeypatch.setattr(feature_extraction, "LARGE_WEIGHTS", 0)
    samples = Dataset.open(result.directory / "data").unlabeled
    expected = result.model.embed(samples.get_images())
    for _ in range(2):  # a cache miss, then a hit
        features = feature_extraction.extract_features(result.model, samples, ["embedding"])
        np.testing.assert_allclose(features["embedding"], expected, atol=1e-3)
        monkeypatch.setattr(feature_extraction, "compute_features", None)


@pytest.mark.parametrize("suffix", ["safetensors", "pt2", "onnx"])
def test_export_is_self_contained(result, images, suffix, tmp_path):
    warplab.export(result, path := tmp_path / f"model.{suffix}")
    if suffix == "onnx":
        (probabilities,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    elif suffix == "pt2":
        program = torch.export.load(io.BytesIO(path.read_bytes())).module()
        probabilities = program(torch.from_numpy(images)).detach().numpy()
    else:
        probabilities = warplab.load(path).predict(images)
    np.testing.assert_allclose(probabilities, result.predict(images), atol=1e-3)


def test_training_from_an_ensemble_starts_from_its_first_encoder(result, config):
    settings = {"pretrain.init": str(result.directory), "pretrain.method": "adapt"}
    settings |= {"transfer.extra_encoder": None, "transfer.mode": "finetune", "transfer.epochs": 1}
    config, data = apply_overrides(config, settings), result.directory / "data"
    runs = warplab.pretrain(data, "a", config), warplab.transfer(result, data, "b", config)
    assert [warplab.load(run.folder).spec.backbone for run in runs] == ["timm/test_vit"] * 2


def test_ensemble_is_a_teacher_and_a_model_for_other_commands(result, config):
    settings = {"pretrain.method": "distil", "methods.distil.teacher": str(result.directory)}
    settings |= {"transfer.teacher": str(result.directory), "transfer.epochs": 1}
    config = apply_overrides(config, settings, {"transfer.extra_encoder": None})
    data = result.directory / "data"
    student = warplab.transfer(warplab.pretrain(data, "a", config).folder, data, "b", config)
    assert warplab.load(student.folder).spec.classes == CLASSES and student.details.has_teacher
    assert warplab.evaluate(result, data, "c", config).details.backbone == "ensemble"
    assert len(warplab.suggest(result, data, 5, "next.csv").paths) == 5


def test_accuracy_is_reported_at_the_shares_of_the_unlabeled_images(images, config):
    rng, config = np.random.default_rng(1), apply_overrides(config, {"compare": ["frozen"]})
    blue_images = rng.integers(0, 150, (120, 16, 16, 3), np.uint8) + np.uint8([0, 0, 100])
    labels = LABELS[:12] + [None] * 126
    result = warplab.train_classifier([*images[:18], *blue_images], labels, config=config)
    assert result.scores.details.class_shares["cv"][0] > 0.8
    assert "estimated class shares" in " ".join(result.summary.split())
    assert result.classify(blue_images).count("blue") >= 114


def test_classifier_without_labels_is_registered_and_then_replaced(images, config):
    config = apply_overrides(config, {"compare": ["frozen"]})

    def train_and_register(labels, classes):
        result = warplab.train_classifier(images, labels, "out", classes=classes, config=config)
        (registration,) = warplab.register([result], "out/data", config=config)
        return result, registration

    result, registration = train_and_register(None, CLASSES)
    assert result.accuracy is None and "accuracy is unmeasured" in result.summary
    assert "warplab suggest out/classifier" in result.summary
    assert (registration.champion, registration.score) == (1, None)
    descriptions = {name: f"the colour {name}" for name in CLASSES}
    assert train_and_register(None, descriptions)[1].champion == 2
    result, registration = train_and_register(LABELS[:12] + [None] * 48, descriptions)
    assert registration.champion == 3 and result.accuracy.image_count == 12
    assert train_and_register(None, CLASSES)[1].champion == 3  # the labels were lost


@pytest.fixture
def automatic_config(config, monkeypatch, tmp_path):
    """Settings whose automatic extra encoder is the directory `downloaded`, while that exists."""
    shutil.copytree(config.transfer.extra_encoder, tmp_path / "downloaded")
    resolve_reference = ModelResolver._resolve_reference

    def resolve_or_fail(resolver, reference):
        if reference == IMAGE_TEXT_MODEL and not (tmp_path / "downloaded").exists():
            raise WeightsUnavailableError(f"Cannot download {reference}.")
        path = str(tmp_path / "downloaded") if reference == IMAGE_TEXT_MODEL else reference
        return resolve_reference(resolver, path)

    monkeypatch.setattr(ModelResolver, "_resolve_reference", resolve_or_fail)
    settings = {"transfer.extra_encoder": "auto", "data.class_names": CLASSES}
    return apply_overrides(config, {"compare": ["frozen"]}, settings)


def test_failed_download_keeps_an_earlier_ensemble(images, automatic_config, tmp_path):
    labels = LABELS[:12] + [None] * 48
    warplab.train_classifier(images, labels, "out", config=automatic_config)
    shutil.rmtree(tmp_path / "downloaded")
    with pytest.raises(warplab.WarplabError, match=r"Cannot download .* was kept"):
        warplab.train_classifier(images, labels, "out", config=automatic_config)
    assert len(warplab.load("out").spec.members) == 2
    first_result = warplab.train_classifier(images, labels, "other", config=automatic_config)
    assert not first_result.model.spec.members


def test_failed_download_is_the_stated_cause_without_labels(images, automatic_config, tmp_path):
    shutil.rmtree(tmp_path / "downloaded")
    with pytest.raises(warplab.WarplabError, match=r"class names need .* Cannot download"):
        warplab.train_classifier(images, config=automatic_config)


def test_model_without_a_text_encoder_cannot_replace_labels(images, config, foundation):
    config = apply_overrides(config, {"compare": ["frozen"], "transfer.extra_encoder": foundation})
    with pytest.raises(warplab.WarplabError, match="cannot use the class names"):
        warplab.train_classifier(images, classes=CLASSES, config=config)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, IMAGE_TEXT_MODEL),
        ({"transfer.extra_encoder": None}, None),
        ({"pretrain.minutes": 2}, None),
        ({"pretrain.foundation": "timm/resnet18"}, None),
        ({"compare": ["warp"]}, None),
        ({"transfer.mode": "finetune"}, None),
        ({"pretrain.minutes": 2, "data.class_names": CLASSES}, IMAGE_TEXT_MODEL),
    ],
)
def test_image_text_model_is_added_only_to_the_defaults(overrides, expected):
    config = apply_overrides(warplab.Config(), *load_recipe_layers("own-images"), overrides)
    assert get_automatic_extra_encoder(config) == expected


@pytest.mark.slow
def test_public_weights_classify_drawings_from_their_names():
    drawings, rng = [], np.random.default_rng(0)
    for index in range(8):
        draw = ImageDraw.Draw(image := Image.new("RGB", (224, 224), "white"))
        left, top, side = rng.integers([10, 10, 80], [70, 70, 140]).tolist()
        draw_shape = draw.rectangle if index % 2 else draw.ellipse
        draw_shape((left, top, left + side, top + side), tuple(rng.integers(0, 200, 3).tolist()))
        drawings.append(image)
    config = warplab.load_config({"tracking": False, "pretrain.method": "frozen"})
    result = warplab.train_classifier(drawings, classes=["circle", "square"], config=config)
    assert result.classify(drawings) == ["circle", "square"] * 4
