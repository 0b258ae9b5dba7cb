"""Loading and serving a registered model through MLflow's own API."""

import base64
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from PIL import Image

import warplab
from warplab.integrations.mlflow import packaging
from warplab.integrations.mlflow.packaging import build_pyfunc_model

pytestmark = pytest.mark.slow

PREDICT_PROGRAM = Path(__file__).parents[2] / "programs" / "predict_without_warplab.py"
CHAMPION = "models:/warplab-shapes@champion"


@pytest.fixture(scope="module")
def packaged_model(pretrained, tmp_path_factory):
    target = tmp_path_factory.mktemp("packaged") / "model"
    build_pyfunc_model(pretrained.folder, warplab.load(pretrained.folder), target)
    return target


@pytest.fixture
def image_paths(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"wide.jpg": (90, 200, 3), "grey.png": (9, 7), "clear.png": (40, 40, 4)}
    for name, shape in shapes.items():
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(tmp_path / name)
    return [tmp_path / name for name in shapes]


def test_pyfunc_model_loads_from_project_root_without_warplab(project, pretrained, shapes):
    warplab.register(pretrained.folder, shapes.folder)
    np.save("images.npy", images := shapes.train.get_images())
    environment = os.environ | {"MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false"}
    environment["MLFLOW_ALLOW_MODEL_CODE_EXECUTION"] = "true"
    command = [sys.executable, PREDICT_PROGRAM, CHAMPION, "images.npy", "outputs.npy"]
    subprocess.run(command, check=True, env=environment)
    expected = warplab.load(CHAMPION).embed(images)
    np.testing.assert_allclose(np.load("outputs.npy"), expected, atol=1e-4)


def test_models_of_two_releases_each_use_their_own_decoder(
    packaged_model, pretrained, image_paths, monkeypatch
):
    other_release = shutil.copytree(packaging.PACKAGE_ROOT, Path("other_release"))
    with (other_release / "data/decode/__init__.py").open("a") as file:
        file.write("decode_image = lambda image, preprocessing: 0\n")
    monkeypatch.setattr(packaging, "PACKAGE_ROOT", other_release)
    encoder = warplab.load(pretrained.folder)
    build_pyfunc_model(pretrained.folder, encoder, Path("other_model"))

    other_model, model = map(mlflow.pyfunc.load_model, ("other_model", str(packaged_model)))

    black_images = np.zeros((len(image_paths), 16, 16, 3), np.uint8)
    np.testing.assert_allclose(
        other_model.predict(image_paths), encoder.embed(black_images), atol=1e-4
    )
    np.testing.assert_allclose(model.predict(image_paths), encoder.embed(image_paths), atol=1e-4)
    assert not np.allclose(encoder.embed(black_images), encoder.embed(image_paths), atol=1e-3)


def test_pyfunc_model_accepts_any_batch_size(packaged_model, pretrained):
    model, encoder = mlflow.pyfunc.load_model(str(packaged_model)), warplab.load(pretrained.folder)
    for count in (0, 1, 1025):
        images = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
        np.testing.assert_allclose(model.predict(images), encoder.embed(images), atol=1e-4)


def test_pyfunc_model_accepts_image_files(packaged_model, pretrained, image_paths):
    model, encoder = mlflow.pyfunc.load_model(str(packaged_model)), warplab.load(pretrained.folder)
    contents = [path.read_bytes() for path in image_paths]
    for inputs in (
        image_paths,
        contents,
        list(map(Image.open, image_paths)),
        pd.DataFrame({"x": contents}),
    ):
        np.testing.assert_allclose(model.predict(inputs), encoder.embed(image_paths), atol=1e-4)


def test_classifier_returns_class_names_when_requested(
    start_server, pretrained, shapes, make_config, tmp_path
):
    run = warplab.transfer(
        pretrained.folder, shapes.folder, "run", make_config({"transfer.mode": "auto"})
    )
    build_pyfunc_model(run.folder, classifier := warplab.load(run.folder), tmp_path / "model")
    images = shapes.val.get_images()
    names = [shapes.classes[index] for index in classifier.predict(images).argmax(1)]
    assert classifier.classify(images) == names and len(set(names)) == 3
    model = mlflow.pyfunc.load_model("model")
    assert model.predict(images, params={"names": True}).tolist() == names
    assert model.predict(images).shape == (len(images), 3)
    server = start_server("models", "serve", "--model-uri=model", "--env-manager=local")
    request = {"inputs": images.tolist(), "params": {"names": True}}
    response = requests.post(f"{server.url}/invocations", json=request, timeout=60)
    assert response.json()["predictions"] == names


def test_pyfunc_model_contains_no_pickle(packaged_model):
    assert not list(packaged_model.rglob("*.pkl"))
    with zipfile.ZipFile(packaged_model / "artifacts" / "network.pt2") as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    assert not [name for name, data in contents.items() if name.endswith((".pt", ".pkl")) and data]
    assert not [name for name, data in contents.items() if b'"use_pickle": true' in data]


def test_pyfunc_model_serves_predictions_over_http(
    start_server, packaged_model, pretrained, shapes, image_paths
):
    server = start_server("models", "serve", f"--model-uri={packaged_model}", "--env-manager=local")
    encoder, images = warplab.load(pretrained.folder), shapes.val.get_images()

    def post_inputs(inputs):
        return requests.post(f"{server.url}/invocations", json={"inputs": inputs}, timeout=60)

    encoded_files = [base64.b64encode(path.read_bytes()).decode() for path in image_paths]
    for payload, local_inputs in ((images.tolist(), images), (encoded_files, image_paths)):
        np.testing.assert_allclose(
            post_inputs(payload).json()["predictions"], encoder.embed(local_inputs), atol=1e-4
        )
    error_response = post_inputs([str(image_paths[0])])
    assert error_response.status_code == 400 and "text must be base64" in error_response.text
