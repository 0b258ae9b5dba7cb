"""Multispectral images in every method and interface."""

import base64

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pytest
import torch
from image_factories import create_scene, encode_tiff, write_files
from mlflow.exceptions import MlflowException

import warplab
from warplab.core.errors import WarplabError
from warplab.integrations.mlflow import packaging
from warplab.models.backbones.multispectral import concatenate_triples, split_into_triples
from warplab.models.transforms.color import apply_color_jitter
from warplab.pretraining import METHODS


def create_tile(index):
    """Return a 13-band image whose class is encoded only in the tenth band's stripe direction."""
    values = create_scene(index, 13).astype("u2") * 9 + 200
    stripes = np.tile(np.uint16([300, 300, 2000, 2000]), (16, 4))
    values[..., 9] = (stripes.T if index % 2 else stripes) + values[..., 9] // 20
    return values


def encode_tile(values):
    return encode_tiff(values, photometric="minisblack", planarconfig="contig")


@pytest.fixture(scope="module")
def tiles(make_config, tmp_path_factory):
    files = {f"{'ab'[n % 2]}/{n}.tif": encode_tile(create_tile(n)) for n in range(100)}
    source = write_files(tmp_path_factory.mktemp("tiles") / "tiles", files)
    return warplab.prepare(source, source.parent / "data", make_config()).folder


@pytest.mark.parametrize(
    ("method", "backbone"), [*((name, "wrn-10-1") for name in METHODS), ("warp", "resnet18")]
)
def test_every_method_uses_the_last_band(
    tiles, make_config, foundation, tmp_path, method, backbone
):
    overrides = {"method": method, "backbone": backbone, "foundation": foundation, "size": 32}
    run = warplab.pretrain(tiles, tmp_path / "run", make_config({"pretrain": overrides}))
    flipped = create_tile(0)
    flipped[..., 12] = flipped[::-1, ::-1, 12]
    first, second = warplab.load(run.folder).embed([create_tile(0), flipped])
    assert not np.allclose(first, second, atol=1e-4)


@pytest.fixture(scope="module", params=["warp", "frozen"])
def classifier(request, tiles, make_config, foundation, tmp_path_factory):
    """Return a classifier's run, in a directory with its encoder's run and scores."""
    size = 32 if request.param == "frozen" else 16
    overrides = {"method": request.param, "foundation": foundation, "size": size}
    config = make_config({"pretrain": overrides, "transfer.mode": "auto"})
    directory = tmp_path_factory.mktemp("runs")
    encoder = warplab.pretrain(tiles, directory / "encoder", config).folder
    warplab.evaluate(encoder, tiles, directory / "scores", config)
    return warplab.transfer(encoder, tiles, directory / "classifier", config)


@pytest.fixture(scope="module")
def packaged_directory(classifier, tmp_path_factory):
    directory = tmp_path_factory.mktemp("packaged") / "model"
    packaging.build_pyfunc_model(classifier.folder, warplab.load(classifier.folder), directory)
    return directory


@pytest.fixture(scope="module")
def new_tiles():
    return np.stack([create_tile(n) for n in range(200, 220)])


def test_classifier_learns_class_in_tenth_band(classifier, new_tiles):
    assert warplab.load(classifier.folder).classify(new_tiles) == ["a", "b"] * 10


def test_report_is_written_for_multispectral_runs(classifier, tmp_path):
    warplab.report([classifier.folder.parent], tmp_path / "report.html")
    assert "<img" in (tmp_path / "report.html").read_text()


def test_served_model_matches_classifier_for_every_input_type(
    classifier, packaged_directory, new_tiles
):
    model = warplab.load(classifier.folder)
    expected, server = model.predict(new_tiles), mlflow.pyfunc.load_model(str(packaged_directory))
    base64_files = [base64.b64encode(encode_tile(tile)).decode() for tile in new_tiles]
    for inputs in (base64_files, new_tiles, new_tiles.transpose(0, 3, 1, 2), new_tiles.tolist()):
        assert np.allclose(server.predict(inputs), expected, atol=1e-4)
    assert len(server.predict(new_tiles[0])) == 1
    assert len(model.predict(new_tiles[0].transpose(2, 0, 1))) == 1


def test_served_model_rejects_integers_that_may_be_bytes(packaged_directory, new_tiles):
    server = mlflow.pyfunc.load_model(str(packaged_directory))
    with pytest.raises(MlflowException, match="may be bytes"):
        server.predict((new_tiles // 16).tolist())


def test_classifier_rejects_other_units_and_band_counts(classifier, new_tiles):
    model = warplab.load(classifier.folder)
    with pytest.raises(WarplabError, match="use the same units"):
        model.predict(new_tiles / 4000)
    with pytest.raises(WarplabError, match="3 bands instead of 13"):
        model.predict(create_scene())


def test_served_model_requires_every_codec(packaged_directory):
    requirements = (packaged_directory / "requirements.txt").read_text()
    for name in ("tifffile", "imagecodecs", "pydicom", "pillow-heif"):
        assert name in requirements


def test_onnx_export_matches_classifier(classifier, tiles, make_config, tmp_path):
    pixels = warplab.prepare(tiles, tmp_path / "again", make_config()).test.get_images()
    warplab.export(classifier.folder, tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": pixels})
    assert np.allclose(actual, warplab.load(classifier.folder).predict(pixels), atol=1e-4)


def test_few_shot_head_favors_the_informative_bands(tiles, make_config, foundation, tmp_path):
    overrides = {"mode": "auto", "labels_per_class": 8, "unlabelled": 0, "control": False}
    run = warplab.transfer(
        foundation, tiles, tmp_path / "run", make_config({"transfer": overrides})
    )
    weights = list(run.record.resolved_settings["feature_weights"].values())
    assert len(weights) == 5 and weights[3] > 0.5


def test_model_with_different_band_count_is_rejected(tiles, pretrained, make_config, tmp_path):
    with pytest.raises(WarplabError, match=r"expects 3 bands.*has 13.*data\.bands"):
        warplab.evaluate(pretrained.folder, tiles, tmp_path / "scores", make_config())


@pytest.mark.parametrize(
    ("bands", "expected"),
    [(2, [0, 1, 1]), (4, [0, 1, 2, 3, 3, 3]), (30, [2 * n + 0.5 for n in range(15)])],
)
def test_bands_are_split_into_triples_for_pretrained_weights(bands, expected):
    x = torch.arange(float(bands)).view(1, -1, 1, 1) + torch.tensor([0, 100]).view(2, 1, 1, 1)
    actual = concatenate_triples(split_into_triples(x), bands).flatten(1)
    assert actual.tolist() == [expected, [100 + value for value in expected]]


def test_color_jitter_is_identical_across_bands():
    images = torch.rand(64, 1, 8, 8).repeat(1, 5, 1, 1)
    views = apply_color_jitter(images, 1.0, 0.5)
    assert not torch.equal(views, images) and torch.allclose(views, views[:, :1], atol=1e-6)
