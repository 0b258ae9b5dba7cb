import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import warplab
from warplab.core.manifest import FILE_MANIFEST
from warplab.core.runs import WEIGHTS
from warplab.data.decode import Preprocessing
from warplab.models.encoder import Encoder
from warplab.models.spec import EncoderSpec

CLASSES = ["a", "b", "c"]
# backbone, input size and channels, the backbone's size and channels, layer, classes
CASES = {
    "wrn-gray-uneven-pooling": ("wrn-10-1", 28, 1, 28, 1, "block3", None),
    "wrn-classifier-shrinks-color-to-gray": ("wrn-10-1", 37, 3, 16, 1, "embedding", CLASSES),
    "nin-odd": ("nin", 19, 3, 19, 3, "block2", None),
    "resnet18-gray-enlarged": ("resnet18", 17, 1, 68, 3, "block2", None),
    "resnet50": ("resnet50", 16, 3, 16, 3, "block1", None),
}


def save_encoder(backbone, input_size, channels, size, backbone_channels, layer, classes):
    """Save an encoder with non-default BatchNorm statistics to `run`; return it and 7 images."""
    torch.manual_seed(0)
    preprocessing = Preprocessing(input_size, channels)
    spec = EncoderSpec(
        backbone,
        preprocessing,
        size,
        [110.0] * backbone_channels,
        [60.0] * backbone_channels,
        size <= 64,
        layer,
        classes,
    )
    encoder = Encoder(spec).train()
    images = torch.randint(256, (7, input_size, input_size, channels), dtype=torch.uint8)
    with torch.no_grad():
        for module in encoder.modules():
            module.momentum = 1.0
        encoder.extract_features(images, ["embedding"])
    encoder.eval().save(Path("run"))
    return encoder, images


@pytest.mark.parametrize("format", ["pt2", "onnx"])
@pytest.mark.parametrize("case", CASES)
def test_export_matches_encoder_at_any_batch_size(case, format):
    onnxruntime = pytest.importorskip("onnxruntime") if format == "onnx" else None
    encoder, images = save_encoder(*CASES[case])
    path = warplab.export("run", f"model.{format}")
    expected = (encoder.predict if encoder.spec.classes else encoder.embed)(images.numpy())
    if onnxruntime:
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = session.get_modelmeta().custom_metadata_map
        actual = [session.run(None, {"images": images[:n].numpy()})[0] for n in (1, 7)]
    else:
        module = torch.export.load(path, extra_files=(metadata := {"warplab": ""})).module()
        actual = [module(images[:n]).numpy() for n in (1, 7)]
    np.testing.assert_allclose(np.concatenate(actual), expected[[0, *range(7)]], rtol=0, atol=1e-4)
    assert json.loads(metadata["warplab"])["classes"] == encoder.spec.classes
    assert sorted(entry.name for entry in Path().iterdir()) == [FILE_MANIFEST, path.name, "run"]


@pytest.mark.parametrize(
    ("name", "size", "classes"), [("resnet18", 65, CLASSES), ("resnet50", 16, None)]
)
def test_resnet_export_loads_in_torchvision(name, size, classes):
    from torchvision.models import get_model

    encoder, images = save_encoder(name, size, 3, size, 3, "embedding", classes)
    model = get_model(name, num_classes=len(CLASSES)).eval()
    if not classes:
        model.fc = torch.nn.Identity()
    if encoder.spec.small_stem:
        model.conv1, model.maxpool = (
            torch.nn.Conv2d(3, 64, 3, 1, 1, bias=False),
            torch.nn.Identity(),
        )
    model.load_state_dict(load_file(warplab.export("run", "model.safetensors")))
    with torch.no_grad():
        actual = model((images.permute(0, 3, 1, 2) - 110.0) / 60)
        expected = encoder.probabilities(images) if classes else encoder(images)
    torch.testing.assert_close(
        actual.softmax(1) if classes else actual, expected, rtol=1e-3, atol=1e-3
    )


def test_wrn_safetensors_export_loads_in_warplab(pretrained, shapes):
    warplab.export(pretrained.folder, Path("copy", WEIGHTS))
    actual, expected = (
        warplab.load(reference).embed(shapes.val.get_images())
        for reference in ("copy", pretrained.folder)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("output_path", "format", "message"),
    [
        ("model.bin", None, "Unknown export format 'bin'"),
        ("model.onnx", "pt2", "end it in .pt2"),
        (f"run/../run/{WEIGHTS}", None, "among this command's inputs"),
        ("run/run.json", "pt2", "among this command's inputs"),
    ],
)
def test_invalid_format_or_output_path_is_rejected(pretrained, output_path, format, message):
    shutil.copytree(pretrained.folder, "run")
    with pytest.raises(warplab.WarplabError, match=message):
        warplab.export("run", output_path, format=format)


def test_previous_export_in_the_run_directory_is_overwritten(pretrained):
    shutil.copytree(pretrained.folder, "run")
    for _ in range(2):
        assert warplab.export("run", "run/model.safetensors").exists()
