"""A Hub directory's config.json has the effect that timm's `local-dir:` source gives it."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from timm.models._hub import save_for_hf

import warplab
from warplab.evaluation.cache import hash_network
from warplab.experiments.jobs.import_model import import_model
from warplab.integrations.mlflow.packaging import build_pyfunc_model
from warplab.models.resolver import ModelResolver

NORMALIZATION = {"mean": [0.2, 0.7, 0.4], "std": [0.1, 0.3, 0.6]}
VIT_ARGS = {"global_pool": "avg", "depth": 2, "img_size": 64}


def save_directory(name, model_args, pretrained_cfg, safe_serialization=True):
    torch.manual_seed(0)
    model = timm.create_model(name, **model_args)
    save_for_hf(model, "hub", safe_serialization=safe_serialization)
    update_config("pretrained_cfg", pretrained_cfg)


def update_config(section, values):
    config = json.loads(Path("hub/config.json").read_text())
    config[section] = config.get(section, {}) | values
    Path("hub/config.json").write_text(json.dumps(config))


def compute_timm_embeddings(paths):
    model = timm.create_model("local-dir:hub", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model(torch.stack([transform(Image.open(path)) for path in paths])).numpy()


@pytest.fixture
def image_paths():
    generator, paths = np.random.default_rng(0), [Path("wide.png"), Path("tall.jpg")]
    for path, size in zip(paths, [(301, 170), (57, 90)], strict=True):
        Image.fromarray(generator.integers(0, 256, (20, 20, 3), np.uint8)).resize(size).save(path)
    return paths


@pytest.mark.parametrize(
    ("name", "model_args", "pretrained_cfg"),
    [
        ("test_vit", {}, NORMALIZATION),
        ("test_resnet", {}, {"crop_pct": 1.1}),
        ("test_vit", VIT_ARGS, {"crop_pct": 0.7, "interpolation": "bilinear"}),
        ("test_vit", VIT_ARGS | {"dynamic_img_size": True, "global_pool": "map"}, {"std": [0.3]}),
        ("test_resnet", {"global_pool": "max"}, {"input_size": [3, 96, 96], "crop_mode": "squash"}),
        ("test_resnet", {"global_pool": "catavgmax"}, NORMALIZATION | {"crop_mode": "border"}),
    ],
)
def test_embeddings_equal_timm_embeddings(name, model_args, pretrained_cfg, image_paths):
    save_directory(name, model_args, pretrained_cfg)
    expected = compute_timm_embeddings(image_paths)
    for reference in ("hub", "hub/model.safetensors", warplab.export("hub", "export.safetensors")):
        np.testing.assert_allclose(warplab.load(reference).embed(image_paths), expected, atol=1e-4)


def test_directory_with_pickled_weights_loads(image_paths):
    save_directory("test_vit", VIT_ARGS, NORMALIZATION, safe_serialization=False)
    expected = compute_timm_embeddings(image_paths)
    np.testing.assert_allclose(warplab.load("hub").embed(image_paths), expected, atol=1e-4)


def test_config_survives_pretraining_transfer_and_export(shapes, make_config):
    save_directory("test_vit", VIT_ARGS, NORMALIZATION)
    config = make_config({"pretrain.init": "hub", "subset.images": 12, "transfer.control": False})
    warplab.pretrain(shapes.folder, "encoder", config)
    warplab.transfer("encoder", shapes.folder, "classifier", config)
    exported_path = warplab.export("classifier", "classifier.safetensors")
    for reference in ("encoder", "classifier", exported_path):
        encoder = warplab.load(reference)
        assert encoder.backbone.model.global_pool == "avg"
        assert encoder.spec.std == pytest.approx([25.5, 76.5, 153])
    timm.create_model("test_vit", num_classes=3, **VIT_ARGS).load_state_dict(
        load_file(exported_path)
    )


@pytest.mark.slow
def test_packaged_model_gives_timm_embeddings(shapes, image_paths):
    save_directory("test_vit", VIT_ARGS, NORMALIZATION | {"crop_mode": "border"})
    run = import_model(ModelResolver()("hub"), shapes, Path("run"))
    build_pyfunc_model(run.folder, warplab.load("run"), Path("packaged"))
    packaged_embeddings = mlflow.pyfunc.load_model("packaged").predict(image_paths)
    np.testing.assert_allclose(packaged_embeddings, compute_timm_embeddings(image_paths), atol=1e-4)


def test_config_changes_lineage_and_feature_cache_keys():
    def compute_keys():
        model = ModelResolver()("hub")
        feature_key = hash_network(model.load(), torch.float32)
        return (
            model.lineage.cache_key,
            model.recipe_hash,
            ModelResolver().get_hash("hub"),
            feature_key,
        )

    save_directory("test_resnet", {}, {})
    keys = [compute_keys()]
    for section, values in [
        ("pretrained_cfg", NORMALIZATION),
        ("model_args", {"global_pool": "max"}),
    ]:
        update_config(section, values)
        keys.append(compute_keys())
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [3] * 4


def test_registered_settings_keep_the_key_of_the_weights_file():
    save_directory("test_resnet.r160_in1k", {}, {})
    config = json.loads(Path("hub/config.json").read_text())
    del config["model_args"]  # timm's own repositories have none
    Path("hub/config.json").write_text(json.dumps(config))
    directory_model = ModelResolver()("hub")
    assert "timm_config" not in directory_model.load().spec.to_dict()
    path = Path("hub/model.safetensors").rename("test_resnet.r160_in1k.safetensors")
    assert ModelResolver()(path).lineage.cache_key == directory_model.lineage.cache_key


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("pretrained_cfg", {"input_size": [3, 64, 96]}, "input_size is .3, 64, 96."),
        ("model_args", {"in_chans": 1}, "requires 3 channels"),
        ("pretrained_cfg", {"std": [0, 1, 1]}, "std is"),
        ("pretrained_cfg", {"mean": [0.5, 0.5]}, "mean is"),
        ("pretrained_cfg", {"interpolation": "random"}, "interpolation is random"),
        ("pretrained_cfg", {"unknown_field": 1}, "unknown_field"),
        ("model_args", {"unknown_argument": 1}, "unknown_argument"),
        ("model_args", {"global_pool": ""}, "must be a vector"),
    ],
)
def test_unsupported_config_raises_error_that_names_the_field(section, values, message):
    save_directory("test_resnet", {}, {})
    update_config(section, values)
    with pytest.raises(warplab.WarplabError, match=f"config.json cannot be used.*{message}"):
        warplab.load("hub")
