"""Load third-party pretrained weights as an encoder with timm's preprocessing for them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from warplab.core.config.schema import TIMM
from warplab.core.errors import WarplabError
from warplab.data.decode import Preprocessing
from warplab.models.backbones.base import EMBEDDING
from warplab.models.encoder import Encoder
from warplab.models.image_text_files import CONFIG_FILENAME
from warplab.models.spec import EncoderSpec
from warplab.models.weights import skip_random_initialization

WRAPPER_KEYS = ("state_dict", "model")  # keys under which training scripts nest the weights
# Key prefixes added by DDP, torch.compile, Lightning, MoCo and other pretraining scripts.
KEY_PREFIXES = ("module.", "_orig_mod.", "model.", "encoder_q.", "backbone.")
IMAGE_TOWER_PREFIX = "visual.trunk."  # in open_clip's checkpoints


def load_pretrained(
    path: Path,
    architecture: str | None,
    origin: dict[str, str],
    timm_config: dict[str, Any] | None = None,
) -> Encoder:
    from warplab.models.backbones.timm import Timm

    weights = _read_state_dict(path)
    if not architecture and "layer4.1.conv2.weight" not in weights:
        raise WarplabError(
            f"Cannot infer the architecture of {path}; name it after timm's architecture, as in "
            "vit_small_patch16_224.safetensors."
        )
    # Recognize torchvision's ResNet-18 and ResNet-50 by their keys, whatever the file name.
    name = architecture or f"resnet{50 if 'layer1.0.conv3.weight' in weights else 18}.tv_in1k"
    spec = _build_spec(name, origin, timm_config)
    with skip_random_initialization():
        encoder = _build_from_config(spec, timm_config, path) if timm_config else Encoder(spec)
    assert isinstance(encoder.backbone, Timm)
    if mismatch := encoder.backbone.load_weights(weights):
        raise WarplabError(
            f"{path} does not match timm's {name} ({mismatch}); put the correct architecture in "
            f"the file name, and check its keys, such as {next(iter(weights), 'none')}."
        )
    return encoder


def load_image_tower(path: Path, origin: dict[str, str]) -> Encoder:
    """Load the image tower of an open_clip checkpoint. Its text tower is not read."""
    from warplab.models.backbones.open_clip_config import read_open_clip_config
    from warplab.models.backbones.timm import Timm

    config_path = path.with_name(CONFIG_FILENAME)
    config = read_open_clip_config(config_path)
    try:
        with safe_open(path, "pt") as file:
            weights = {
                key.removeprefix(IMAGE_TOWER_PREFIX): file.get_tensor(key)
                for key in file.keys()  # noqa: SIM118
                if key.startswith(IMAGE_TOWER_PREFIX)
            }
    except SafetensorError as error:
        raise WarplabError(f"{path} is damaged ({error}); download it again.") from None
    try:
        with skip_random_initialization():
            backbone = Timm(config.architecture, config.timm_config)
    except (TypeError, ValueError, AssertionError) as error:
        raise WarplabError(
            f"{config_path} cannot be used ({type(error).__name__}: {error}); check its image_size "
            "and timm_model_kwargs."
        ) from None
    if mismatch := backbone.load_weights(weights):
        raise WarplabError(
            f"{path} does not match vision_cfg in {CONFIG_FILENAME} ({mismatch}); take both from "
            "the same repository."
        )
    return Encoder(_build_spec(config.architecture, origin, config.timm_config), backbone)


def _build_spec(
    name: str, origin: dict[str, str], timm_config: dict[str, Any] | None
) -> EncoderSpec:
    from warplab.models.backbones.timm_registry import get_timm_config

    config = get_timm_config(name, timm_config)
    size = config.input_size[-1]
    stretch = config.crop_mode == "squash"
    preprocessing = Preprocessing(size, 3, None, config.crop_pct, config.interpolation, stretch)
    mean, std = ([255 * value for value in values] for values in (config.mean, config.std))
    if config.crop_mode == "border":
        preprocessing = replace(preprocessing, fit="pad", border_color=tuple(map(round, mean)))
    elif config.crop_pct > 1:  # the resized image is smaller than the input
        preprocessing = replace(preprocessing, border_color=(0, 0, 0))
    return EncoderSpec(
        TIMM + name,
        preprocessing,
        size,
        mean,
        std,
        False,
        pretrained=origin,
        unfitted=True,
        timm_config=timm_config,
    )


def _build_from_config(spec: EncoderSpec, timm_config: dict[str, Any], path: Path) -> Encoder:
    """Build the encoder, and verify that it outputs one vector per image at the configured size."""
    context = f"{path.with_name('config.json')} cannot be used with {spec.backbone}"
    try:
        encoder = Encoder(spec)
        embedding_shape = encoder.shapes[EMBEDDING]
    except MemoryError:
        raise
    except Exception as error:  # timm's constructors raise nearly every type on a bad argument
        raise WarplabError(
            f"{context} ({type(error).__name__}: {error}); check its input_size and its "
            f"model_args, {timm_config['model_args']}."
        ) from None
    if len(embedding_shape) != 1:
        raise WarplabError(
            f"{context}: the output for an image has shape {embedding_shape}, and must be a "
            "vector; set global_pool in its model_args."
        )
    return encoder


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            state: Any = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        for key in WRAPPER_KEYS:
            state = state[key] if isinstance(state.get(key), Mapping) else state
        weights = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    except PermissionError:
        raise
    except Exception:  # unpickling a file of another format can raise nearly any exception type
        raise WarplabError(
            f"Cannot read a state dict from {path}; give a complete .safetensors or .pth file that "
            "contains only tensors."
        ) from None
    # Stripping a prefix also drops the keys without it, such as those of a projection head.
    while prefix := _find_key_prefix(weights):
        weights = {
            key.removeprefix(prefix): value
            for key, value in weights.items()
            if key.startswith(prefix)
        }
    return weights


def _find_key_prefix(weights: dict[str, Tensor]) -> str | None:
    for prefix in KEY_PREFIXES:
        if any(key.startswith(prefix) for key in weights):
            return prefix
    return None
