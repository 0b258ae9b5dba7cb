"""The timm adapter, on untrained models."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from model_fixtures import FAMILIES, SWIN
from PIL import Image
from safetensors.torch import load_file, save_file

import warplab
from warplab.core.migrations import IMAGENET_MEAN
from warplab.data.decode import Preprocessing, decode_image
from warplab.evaluation.feature_extraction import update_batch_norm_stats
from warplab.experiments.jobs.factory import create_method
from warplab.models.backbones import build_backbone
from warplab.models.factory import build_encoder_spec, create_random_encoder
from warplab.training.loop import resolve_auto_settings
from warplab.training.optimizers import Muon
from warplab.training.train_step import TrainStep

DYNAMIC_SIZE_OPTIONS = {
    "test_vit": {"dynamic_img_size": True},
    "narrow_swin": {"strict_img_size": False},
}
CPU = torch.device("cpu")


def perturb_weights(network):
    """Add noise so that, as after training, no weight is 0 and no BatchNorm is the identity."""
    torch.manual_seed(0)
    for name, value in network.state_dict().items():
        if value.is_floating_point():
            value += 0.02 * (torch.rand_like if "var" in name else torch.randn_like)(value)
    return network.eval()


@pytest.mark.parametrize("name", [*FAMILIES, SWIN, "timm/densenet121", "timm/gmlp_ti16_224"])
@torch.no_grad()
def test_feature_maps_and_inference_copy_match_timm_model(name):
    backbone = perturb_weights(build_backbone(name, 3))
    size = backbone.get_supported_size(50)
    x = torch.randn(2, 3, size, size)
    feature_maps = backbone.compute_feature_maps(x, [*backbone.blocks, "embedding"])
    assert list(feature_maps)[:2] == ["block1", "block2"] and len(backbone.main_blocks) == 4
    for block in backbone.main_blocks:
        assert feature_maps[block].shape[2] == feature_maps[block].shape[3] < size / 3
        torch.testing.assert_close(
            backbone.compute_feature_maps(x, [block])[block], feature_maps[block]
        )
    for embedding in (feature_maps["embedding"], backbone.copy_for_inference(size)(x)):
        torch.testing.assert_close(embedding, backbone.model(x), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=FAMILIES)
def pretrained_run(request, shapes, make_config, tmp_path_factory):
    config = make_config({"pretrain": {"backbone": request.param, "epochs": 2, "size": 32}})
    return warplab.pretrain(shapes.folder, tmp_path_factory.mktemp("timm") / "run", config)


@pytest.mark.parametrize(
    ("mode", "blocks"), [("freeze", 2), ("freeze", "all"), ("finetune", 2), ("scratch", "all")]
)
def test_transfer_updates_only_unfrozen_layers(pretrained_run, shapes, make_config, mode, blocks):
    settings = {"mode": mode, "blocks": blocks, "epochs": 3, "precision": "float32"}
    run = warplab.transfer(
        pretrained_run.folder, shapes.folder, "out", make_config({"transfer": settings})
    )
    before, after = warplab.load(pretrained_run.folder), warplab.load("out")
    images = torch.from_numpy(shapes.test.get_images())
    with torch.no_grad():
        old_features, new_features = (
            encoder.extract_features(images, encoder.layers) for encoder in (before, after)
        )
    frozen_layers = before.layers[: None if blocks == "all" else blocks] if mode == "freeze" else []
    assert [
        layer for layer in old_features if torch.equal(old_features[layer], new_features[layer])
    ] == frozen_layers
    is_correct = after.predict(images).argmax(1) == shapes.test.labels
    assert run.scores.get("test", "accuracy").value == round(100 * is_correct.mean(), 2)


def test_export_loads_in_timm_and_warplab(pretrained_run, shapes, make_config):
    warplab.transfer(pretrained_run.folder, shapes.folder, "classifier", make_config())
    for run_directory, class_count in ((pretrained_run.folder, 0), ("classifier", 3)):
        encoder, path = (
            warplab.load(run_directory),
            warplab.export(run_directory, "model.safetensors"),
        )
        name, images = encoder.spec.backbone.removeprefix("timm/"), shapes.val.get_images()
        options = DYNAMIC_SIZE_OPTIONS.get(name, {})
        timm_model = timm.create_model(name, num_classes=class_count, **options).eval()
        timm_model.load_state_dict(load_file(path), strict=True)
        with torch.no_grad():
            x = encoder.resize_and_normalize(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
            expected = encoder.head(encoder.backbone(x)) if class_count else encoder.backbone(x)
            torch.testing.assert_close(timm_model(x), expected, atol=1e-4, rtol=1e-4)
        assert warplab.load(path).spec == encoder.spec
        np.testing.assert_array_equal(warplab.load(path).embed(images), encoder.embed(images))


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("size", [(224, 224), (640, 480), (61, 97), (1001, 333)])
def test_pretrained_preprocessing_matches_timm_pixels(size, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    options = {"crop_pct": 0.95, "crop_mode": mode, "interpolation": "bicubic", "normalize": False}
    expected = timm.data.create_transform(224, **options)(image).permute(1, 2, 0).numpy()
    preprocessing = Preprocessing(224, 3, crop=0.95, stretch=mode == "squash")
    np.testing.assert_array_equal(decode_image(image, preprocessing), expected)


def test_batch_norm_update_disables_stochastic_depth(shapes):
    encoder = create_random_encoder(build_encoder_spec(shapes, "timm/tiny_vit_11m_224", 32), 0)
    assert any(getattr(module, "drop_prob", 0) for module in encoder.modules())
    states = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        update_batch_norm_stats(encoder, shapes.val)
        states.append({key: value.clone() for key, value in encoder.state_dict().items()})
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_position_embedding_has_reduced_learning_rate(shapes, make_config):
    task = create_method(make_config({"pretrain.backbone": "timm/test_vit"}), shapes)
    assert task.get_lr_multipliers()[task.encoder.backbone.model.pos_embed] == 0.1


def test_muon_optimizes_only_vit_matrices(shapes, make_config):
    config = make_config({"pretrain.backbone": "timm/test_vit"})
    task = create_method(config, shapes)
    train_step = TrainStep(
        task, resolve_auto_settings(config.pretrain, task, shapes.train, CPU), 0, CPU
    )
    muon_optimizers = [
        optimizer for optimizer in train_step.optimizers if isinstance(optimizer, Muon)
    ]
    muon_weights = {
        weight
        for optimizer in muon_optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    model = task.encoder.backbone.model
    assert model.blocks[0].attn.qkv.weight in muon_weights
    assert not {model.pos_embed, model.cls_token, task.head.weight} & muon_weights


def test_imagenet_mean_does_not_imply_pretrained_weights(shapes):
    create_random_encoder(
        replace(build_encoder_spec(shapes, "wrn-10-1"), mean=IMAGENET_MEAN), 0
    ).save(Path())
    assert warplab.load(".").spec.pretrained is None


@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("test_vit.safetensors", "model."),
        ("my_test_vit_final.pth", "module."),
        ("test_vit.r160_in1k.ckpt", "module.backbone."),
        ("snapshot/model.safetensors", "backbone."),
    ],
)
def test_local_weights_load_by_architecture_name(file, prefix, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = perturb_weights(timm.create_model("test_vit", num_classes=7))
    state = {prefix + key: value for key, value in model.state_dict().items()}
    state["module.projector.0.weight" if "module" in prefix else "projector"] = torch.ones(2)
    Path("snapshot").mkdir()
    Path("snapshot/config.json").write_text('{"architecture": "test_vit"}')
    if file.endswith(".safetensors"):
        save_file(state, file)
    else:
        torch.save({"epoch": 3, "state_dict": state}, file)
    encoder = warplab.load(file.removesuffix("/model.safetensors"))
    assert torch.equal(
        encoder.backbone.model.blocks[5].mlp.fc2.weight, model.blocks[5].mlp.fc2.weight
    )
    assert encoder.spec.mean == [127.5] * 3 and encoder.spec.pretrained["licence"] == "unknown"


@pytest.fixture
def unnamed_weights():
    """Return a file of `test_vit` weights whose name does not give the architecture."""
    save_file(timm.create_model("test_vit").state_dict(), "weights.safetensors")
    return "weights.safetensors"


def test_file_without_weights_is_rejected():
    Path("table.csv").write_text("a,b\n1,2\n")
    with pytest.raises(warplab.WarplabError, match=r"state dict from table\.csv.*or \.pth"):
        warplab.load("table.csv")


def test_weights_of_a_deeper_network_are_rejected():
    save_file(timm.create_model("resnet34").state_dict(), "resnet18.safetensors")
    with pytest.raises(warplab.WarplabError, match=r"not match timm's resnet18 \(unexpected key"):
        warplab.load("resnet18.safetensors")


def test_weights_of_unknown_architecture_are_rejected(unnamed_weights):
    with pytest.raises(warplab.WarplabError, match="name it after timm's architecture"):
        warplab.load(unnamed_weights)


def test_backbone_setting_names_the_architecture_of_init(unnamed_weights, shapes, make_config):
    config = make_config({"pretrain": {"init": unnamed_weights, "backbone": "timm/test_vit"}})
    assert create_method(config, shapes).encoder.spec.pretrained


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("facebook/dinov2-small", "Did you mean timm/vit_small_patch14_dinov2.lvd142m"),
        ("timm/resnet18.a1_in1kk", "did you mean timm/resnet18.a1_in1k"),
    ],
)
def test_unknown_model_error_suggests_the_closest_name(model, message):
    with pytest.raises(warplab.WarplabError, match=message):
        warplab.load(model)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"pretrain.backbone": ["timm/convnext_ato"]}, "did you mean timm/convnext_atto"),
        (
            {"pretrain.backbone": ["nin"], "pretrain.init": ["weights.safetensors"]},
            "pretrain.init overrides",
        ),
    ],
)
@pytest.mark.usefixtures("unnamed_weights")
def test_search_space_with_invalid_backbone_is_rejected(shapes, make_config, space, message):
    with pytest.raises(warplab.WarplabError, match=message):
        warplab.tune(shapes.folder, "out", make_config({"tune.space": space}))


def test_grid_over_backbones_is_rejected_with_init(shapes, make_config):
    grid = {"ablate.grid": {"pretrain.backbone": ["nin", "wrn-10-1"]}, "pretrain.init": "any"}
    with pytest.raises(warplab.WarplabError, match=r"comes from pretrain\.init"):
        warplab.ablate(shapes.folder, "out", make_config(grid))
