"""Fixtures for the whole suite. No test connects to another host."""

import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs one process per core
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "WARPLAB_STORAGE", "DVC_ROOT"):
    os.environ.pop(name, None)
# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(50_000)  # the same threshold as the CLI

QUICK = {
    "device": "cpu",
    "tracking": False,
    "data.val_fraction": 0.1,  # `auto` would hold out none of so few labels
    "data.test_fraction": 0.2,
    "transfer.mode": "finetune",
    "pretrain.method": "regression",
    "pretrain.foundation": None,
    "pretrain.epochs": 1,
    "probes.epochs": 1,
    "probes.mlp_width": 16,
    "probes.conv_width": 8,
    "probes.conv_units": 1,
    "transfer.epochs": 1,
    "tune.checks": 0,
}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in an empty directory, without the checkout's params.yaml and mlflow.db."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_cache(tmp_path_factory):
    os.environ["WARPLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def foundation(tmp_path_factory):
    """Return the path of a tiny random ViT's weights, a substitute for pretrained weights."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("foundation") / "test_vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), file)
    return str(file)


@pytest.fixture
def offline_hub(monkeypatch, tmp_path_factory):
    """Make every download from Hugging Face fail in this process."""
    from huggingface_hub import constants

    from warplab.models.resolver import _hash_cached_weights

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    _hash_cached_weights.cache_clear()
    yield
    _hash_cached_weights.cache_clear()


@pytest.fixture(scope="session")
def make_config():
    """Return a factory of configs for short runs without MLflow; it takes dotted-key overrides."""
    from warplab.core.config.loading import apply_overrides
    from warplab.core.config.schema import Config

    return lambda changes=None: apply_overrides(Config(), QUICK, changes or {})


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """Return a directory of 120 16×16 RGB images, with a subdirectory for each of 3 classes."""
    directory, rng = tmp_path_factory.mktemp("source") / "shapes", np.random.default_rng(0)
    for index in range(120):
        name = ("box", "disc", "roof")[index % 3]
        image = Image.fromarray(rng.integers(0, 60, (16, 16, 3), np.uint8))
        x, y = rng.integers(1, 6, 2).tolist()
        draw, color = ImageDraw.Draw(image), tuple(rng.integers(120, 256, 3).tolist())
        if name == "roof":
            draw.polygon([(x, y + 9), (x + 9, y + 9), (x + 4, y)], color)
        else:
            (draw.rectangle if name == "box" else draw.ellipse)((x, y, x + 9, y + 9), color)
        (directory / name).mkdir(parents=True, exist_ok=True)
        image.save(directory / name / f"{index}.png")
    return directory


@pytest.fixture(scope="session")
def shapes(shapes_directory, make_config):
    """Return `shapes_directory` as a prepared Dataset. It is shared: do not modify it."""
    from warplab.api.data import prepare

    return prepare(shapes_directory, shapes_directory.parent / "data", make_config())


@pytest.fixture(scope="session")
def pretrained(shapes, make_config, tmp_path_factory):
    """Return a Run pretrained on `shapes` for 5 epochs. It is shared: do not modify it."""
    from warplab.experiments.jobs.pretrain import pretrain

    return pretrain(
        make_config({"pretrain.epochs": 5}), shapes, tmp_path_factory.mktemp("runs") / "run"
    )


@pytest.fixture(scope="session")
def public_data():
    """Return the directory of real datasets in WARPLAB_TEST_DATA, or skip the test if unset."""
    if "WARPLAB_TEST_DATA" not in os.environ:
        pytest.skip("WARPLAB_TEST_DATA is not set")
    return Path(os.environ["WARPLAB_TEST_DATA"])
