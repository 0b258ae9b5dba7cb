"""Tests with real pretrained weights, skipped if the weights cannot be downloaded."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import timm
import torch
from model_fixtures import PRETRAINED_MODELS, download_pretrained  # noqa: F401
from PIL import Image, ImageFilter
from safetensors.torch import load_file

import warplab
from warplab.core.runs import find_runs
from warplab.evaluation.probes import predict_knn
from warplab.integrations.mlflow.packaging import build_pyfunc_model

pytestmark = pytest.mark.slow

DINO, RESNET, _, MOBILE = PRETRAINED_MODELS


@pytest.fixture
def photo_paths():
    rng, paths = np.random.default_rng(0), []
    Path("photos").mkdir()
    for name, size in {"a.png": (224, 224), "b.jpg": (2300, 2101), "c.png": (61, 97)}.items():
        coarse = Image.fromarray(rng.integers(0, 256, (30, 30, 3), np.uint8))
        coarse.resize(size).filter(ImageFilter.SHARPEN).save(path := Path("photos", name))
        paths.append(path)
    return paths


@pytest.fixture(scope="module")
def shapes(shapes_directory, make_config, tmp_path_factory):
    """Return a quarter of the shapes dataset, because these networks run at 224 px."""
    directory = tmp_path_factory.mktemp("few")
    for path in shapes_directory.glob("*/*.png"):
        if int(path.stem) < 30:
            (target := directory / "shapes" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    return warplab.prepare(
        directory / "shapes", directory / "data", make_config({"data.val_fraction": 0.2})
    )


@pytest.mark.parametrize("name", PRETRAINED_MODELS)
def test_all_export_formats_match_timm_embeddings(download_pretrained, name, photo_paths, shapes):  # noqa: F811
    from warplab.data.decode import decode_image
    from warplab.experiments.jobs.import_model import import_model
    from warplab.models.resolver import ModelResolver

    timm_model = timm.create_model(
        download_pretrained(name).removeprefix("timm/"), True, num_classes=0
    ).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    with torch.no_grad():
        expected = timm_model(torch.stack([transform(Image.open(path)) for path in photo_paths]))
    warplab.embed(name, "photos", "ours.npy")
    embeddings = np.load("ours.npy")
    assert torch.cosine_similarity(torch.from_numpy(embeddings), expected).min() > 0.9999

    timm_model.load_state_dict(load_file(warplab.export(name, "m.safetensors")), strict=True)
    run = import_model(ModelResolver()(name), shapes, Path("run"))
    build_pyfunc_model(run.folder, encoder := warplab.load("run"), Path("packaged"))
    packaged_embeddings = mlflow.pyfunc.load_model("packaged").predict(photo_paths)
    np.testing.assert_allclose(packaged_embeddings, embeddings, rtol=0, atol=1e-4)
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.disable_telemetry_events()
    pixels = np.stack([decode_image(path, encoder.spec.preprocessing) for path in photo_paths])
    session = onnxruntime.InferenceSession(warplab.export(name, "m.onnx"))
    np.testing.assert_allclose(
        session.run(None, {"images": pixels})[0], embeddings, rtol=0, atol=1e-4
    )


@pytest.fixture
def config(download_pretrained, make_config):  # noqa: F811
    models = {
        "pretrain.init": download_pretrained(DINO),
        "evaluate.baseline": download_pretrained(MOBILE),
    }
    return make_config(models | {"subset.images": 12})


def test_lineage_records_pretrained_weights_through_transfer(shapes, config):
    first = warplab.pretrain(shapes.folder, "first", config)
    init_lineage = first.record.lineage.init
    assert (init_lineage.license, first.record.resolved_settings["size"]) == ("apache-2.0", 70)
    second = warplab.transfer("first", shapes.folder, "second", config)
    assert second.record.lineage.model.pretrained["hash"] == init_lineage.hash


def test_pretrained_weights_are_evaluated_against_a_pretrained_baseline(shapes, config):
    scores = warplab.evaluate(DINO, shapes.folder, "scores", config).scores
    assert scores.baselines == ["baseline", "untrained", "pixels"]
    assert {"block3", "block12", "embedding"} < set(scores.values["test"]["knn"])


def test_registered_pretrained_model_reproduces_its_score(download_pretrained, shapes, monkeypatch):  # noqa: F811
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # as `embed` runs
    (version,) = warplab.register(download_pretrained(MOBILE), shapes.folder)
    assert warplab.register(MOBILE, shapes.folder) == [version]
    registered_model = warplab.load(version.uri)
    train_features, val_features = (
        torch.from_numpy(registered_model.embed(samples.get_images()))
        for samples in (shapes.train, shapes.val)
    )
    predictions = predict_knn(
        train_features, torch.from_numpy(shapes.train.labels), val_features, 20
    )
    assert version.score == round(100 * (predictions.numpy() == shapes.val.labels).mean(), 2)
    images = shapes.val.get_images()
    np.testing.assert_array_equal(
        *(warplab.load(reference).embed(images) for reference in (version.uri, MOBILE))
    )


def test_ablation_accepts_all_four_model_reference_types(download_pretrained, shapes, make_config):  # noqa: F811
    pretrained = warplab.pretrain(shapes.folder, "mine", make_config())
    (version,) = warplab.register(pretrained.folder, shapes.folder)
    path = warplab.export(pretrained.folder, "mine.safetensors")
    init_models = [
        download_pretrained(MOBILE),
        version.uri,
        str(pretrained.folder),
        str(path),
        None,
    ]
    grid = {"pretrain.init": init_models, "pretrain.backbone": ["wrn-10-1", "wrn-10-2"]}
    config = make_config({"ablate": {"grid": grid, "seeds": [0]}, "subset.images": 12})
    names = list(warplab.ablate(shapes.folder, "out", config).metrics["test"]["knn"])
    assert names[:4] == [f"pretrain.init={init}" for init in init_models[:4]] and len(names) == 6
    records = [run.record for run, _ in find_runs(Path("out")) if run.record.resolved_settings]
    assert {record.resolved_settings["backbone"] for record in records} == {
        MOBILE,
        "wrn-10-1",
        "wrn-10-2",
    }
    sources = {record.lineage.init.source for record in records if record.lineage.init}
    assert MOBILE in sources
