"""The default `data.fit` keeps the whole image, and a stored "auto" keeps its meaning."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import warplab
from warplab.data.decode import Preprocessing, decode_image
from warplab.models.factory import (
    build_encoder_spec,
    configure_for_dataset,
    create_random_encoder,
    describe_resolution_mismatch,
)


def create_image(width, height, seed=0):
    """Return a dark image with a white defect at its left edge."""
    pixels = np.random.default_rng(seed).integers(0, 60, (height, width, 3), np.uint8)
    pixels[:, : width // 20] = 255
    return pixels


def prepare_images(sizes, config):
    Path("images").mkdir(exist_ok=True)
    for index, size in enumerate(sizes):
        Image.fromarray(create_image(*size, index)).save(f"images/{index}.png")
    return warplab.prepare("images", "data", config)


def create_encoder(data, fit):
    spec = build_encoder_spec(data, "wrn-10-1")
    return create_random_encoder(
        replace(spec, preprocessing=replace(spec.preprocessing, fit=fit)), 0
    )


@pytest.mark.parametrize("size", [(140, 100), (150, 100), (112, 100), (400, 100)])
def test_default_fit_keeps_edge_defect_in_dataset(make_config, size):
    data = prepare_images([size] * 3, make_config())
    assert (data.all_samples.get_images().max((1, 2, 3)) == 255).all()


def test_model_of_square_images_keeps_edge_defect_at_inference(make_config, foundation):
    data = prepare_images([(100, 100)] * 3, make_config())
    for spec in (
        build_encoder_spec(data, "wrn-10-1"),
        configure_for_dataset(warplab.load(foundation), data).spec,
    ):
        assert decode_image(create_image(140, 100), spec.preprocessing).max() == 255


def test_stored_auto_crops_up_to_three_by_two():
    preprocessing = Preprocessing(size=32, channels=3, fit="auto")
    assert decode_image(create_image(140, 100), preprocessing).max() < 100
    assert decode_image(create_image(160, 100), preprocessing).max() == 255


@pytest.mark.parametrize(
    ("sizes", "is_comparable"),
    [
        ([(140, 100)] * 3, False),
        ([(100, 100)] * 3 + [(140, 100)], False),  # the median image is square
        ([(200, 100)] * 3 + [(140, 100)], False),  # both stretch the median image
        ([(100, 100), (200, 100), (300, 100)], True),
    ],
)
def test_model_with_stored_auto_is_comparable_only_if_preprocessing_matches(
    make_config, sizes, is_comparable
):
    data = prepare_images(sizes, make_config())
    assert describe_resolution_mismatch(create_encoder(data, "stretch"), data) is None
    reason = describe_resolution_mismatch(create_encoder(data, "auto"), data)
    assert reason is None if is_comparable else reason.endswith("set data.fit=crop")


def test_public_weights_that_crop_are_not_scored_on_stretched_images(make_config, foundation):
    encoder, sizes = warplab.load(foundation), [(140, 100)] * 3
    assert "data.fit=crop" in describe_resolution_mismatch(
        encoder, prepare_images(sizes, make_config())
    )
    assert (
        describe_resolution_mismatch(
            encoder, prepare_images(sizes, make_config({"data.fit": "crop"}))
        )
        is None
    )
