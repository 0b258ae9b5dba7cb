"""Inference decodes a file to the same pixels that the model was evaluated on."""

from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import warplab
from warplab.data.decode import Preprocessing, decode_image
from warplab.data.stream import stream_images
from warplab.integrations.mlflow.packaging import build_pyfunc_model
from warplab.models.factory import (
    build_encoder_spec,
    create_random_encoder,
    resize_dataset_for_encoder,
)
from warplab.models.spec import EncoderSpec

# Draft decoding of a JPEG starts at 4 times the target size: for 224 px, for 64 px only, and never.
IMAGE_SIZES = [(1300, 1000), (450, 620), (900, 240), (64, 64)]


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("source") / "photos", np.random.default_rng(0)
    for label, suffix in (("jpeg", "jpg"), ("png", "png")):
        (directory / label).mkdir(parents=True)
        for index, size in enumerate(IMAGE_SIZES):
            noise = Image.fromarray(generator.integers(0, 256, (90, 90, 3), np.uint8))
            noise.resize(size, Image.Resampling.NEAREST).save(
                directory / label / f"{index}.{suffix}"
            )
    return directory


@pytest.mark.parametrize("fit", ["auto", "crop", "pad", "stretch"])
def test_decode_equals_scored_pixels_at_each_input_size(photo_directory, make_config, fit):
    data = warplab.prepare(photo_directory, "data", make_config({"data.fit": fit}))
    for size in (48, 64, 112, 224):
        encoder = create_random_encoder(build_encoder_spec(data, "wrn-10-1", size), 0)
        preprocessing = EncoderSpec.from_stored(encoder.spec.to_dict()).preprocessing
        scored = resize_dataset_for_encoder(encoder, data).all_samples
        for path, expected in zip(scored.get_paths(), scored.get_images(), strict=True):
            assert np.array_equal(decode_image(photo_directory / path, preprocessing), expected)
        (batch,) = stream_images(data.folder, preprocessing, 100)
        assert np.array_equal(batch.images, scored.get_images())
    assert data.limit_size(112).limit_size(48).preprocessing.stored_size == 224


def test_python_predict_and_mlflow_match_evaluated_probabilities(photo_directory, make_config):
    config = make_config(
        {"data.val_fraction": 0, "data.test_fraction": 0, "transfer.mode": "linear"}
    )
    data = warplab.prepare(photo_directory, "data", config)
    warplab.pretrain("data", "encoder", config)
    warplab.transfer("encoder", "data", "classifier", config)
    classifier = warplab.load("classifier")
    scored = data.limit_size(64).all_samples
    with torch.no_grad():
        expected = classifier.probabilities(torch.from_numpy(scored.get_images())).numpy()
    paths = [photo_directory / path for path in scored.get_paths()]
    build_pyfunc_model(Path("classifier"), classifier, Path("packaged"))
    pyfunc_model = mlflow.pyfunc.load_model("packaged")
    for inputs in (paths, [path.read_bytes() for path in paths], scored.get_images()):
        np.testing.assert_allclose(classifier.predict(inputs), expected, atol=1e-5)
        np.testing.assert_allclose(pyfunc_model.predict(inputs), expected, atol=1e-4)

    warplab.predict("classifier", photo_directory, "predictions.csv", config=config)
    table = pd.read_csv("predictions.csv", index_col="path").loc[scored.get_paths()]
    np.testing.assert_allclose(table[["p(jpeg)", "p(png)"]], expected, atol=1e-5)

    for path in scored.get_paths()[:2]:
        (match,) = warplab.similar(
            "encoder", [photo_directory / path], "data", count=1, config=config
        )
        assert (match.path, match.similarity) == (path, 1)


def test_npy_file_is_resized_twice_and_network_input_is_unchanged():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    np.save("image.npy", pixels)
    preprocessing = Preprocessing(32, 3, stored_size=50)
    assert np.array_equal(decode_image(pixels, preprocessing), pixels)
    stored = decode_image("image.npy", Preprocessing(50, 3))
    assert np.array_equal(
        decode_image("image.npy", preprocessing), decode_image(stored, preprocessing)
    )


def test_preprocessing_without_stored_size_resizes_once(photo_directory):
    preprocessing = Preprocessing(size=64, channels=3, intensity=None, fit="stretch")
    path = photo_directory / "png" / "1.png"
    expected = Image.open(path).resize((64, 64), Image.Resampling.BICUBIC, reducing_gap=3.0)
    assert np.array_equal(decode_image(path, preprocessing), expected)
    assert not np.array_equal(decode_image(path, replace(preprocessing, stored_size=224)), expected)
    assert "stored_size" not in preprocessing.to_dict()
