"""The stored image size, and the input size of each network."""

from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

import warplab
from warplab.data.decode import decode_image
from warplab.experiments.jobs.factory import create_method


@pytest.fixture(scope="module")
def photos(tmp_path_factory, shapes_directory):
    directory = tmp_path_factory.mktemp("large") / "photos"
    for file in sorted(shapes_directory.glob("*/1?.png")):
        (directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((700, 600)).save(directory / file.parent.name / f"{file.stem}.jpg")
    return directory


@pytest.mark.parametrize(
    ("setting", "stored_size", "scratch_size", "pretrained_size"),
    [("auto", 224, 64, 224), (32, 32, 32, 126), (96, 96, 96, 224), (518, 518, 64, 518)],
)
def test_input_size_depends_on_stored_size_and_backbone(
    photos, make_config, setting, stored_size, scratch_size, pretrained_size
):
    data = warplab.prepare(photos, "data", make_config({"data.size": setting}))
    assert data.train.shape[1] == stored_size
    assert create_method(make_config(), data).data.train.shape[1] == scratch_size
    name = "vit_small_patch14_dinov2"
    save_file(timm.create_model(name).state_dict(), f"{name}.safetensors")
    method = create_method(make_config({"pretrain.init": f"{name}.safetensors"}), data)
    assert (method.encoder.spec.size, method.data.train.shape[1]) == (pretrained_size, stored_size)


def test_small_network_trains_on_the_same_pixels_as_inference(photos, make_config, monkeypatch):
    monkeypatch.setattr("warplab.data.resized_array.MAX_CACHE_BYTES", 3 * 64 * 64 * 3)
    data = warplab.prepare(photos, "data", make_config())
    warplab.pretrain("data", "run", make_config({"pretrain.size": 48}))
    warplab.transfer("run", "data", "classifier", make_config())
    assert [warplab.load(run).spec.size for run in ("run", "classifier")] == [48, 48]
    resized, paths = data.limit_size(64), Path("data/train/paths.json").read_text().split('"')[1::2]
    inference_pixels = np.stack(
        [decode_image(photos / path, resized.preprocessing) for path in paths]
    )
    for _ in range(2):  # the second pass reads some images from the cache
        assert np.array_equal(resized.train.get_images(), inference_pixels)


def test_auto_size_keeps_dataset_within_byte_budget(photos, make_config, monkeypatch):
    sizes = []
    for budget in (10 * 3 * 112**2, 1):
        monkeypatch.setattr("warplab.data.prepare.infer_preprocessing.AUTO_BYTES", budget)
        sizes.append(warplab.prepare(photos, "data", make_config()).preprocessing.size)
    assert sizes == [112, 64]
