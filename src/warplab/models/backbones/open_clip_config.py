"""The open_clip_config.json of a SigLIP or SigLIP 2 model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warplab.core.atomic_io import read_json
from warplab.core.errors import WarplabError
from warplab.models.backbones.hub_config import validate_input_fields
from warplab.models.backbones.timm_registry import is_known_model

CROP_MODE_BY_RESIZE_MODE = {"squash": "squash", "shortest": "center", "longest": "border"}
# The fields that distinguish SigLIP from open_clip's other architectures.
REQUIRED_VALUES: dict[str, dict[str, object]] = {
    "vision_cfg": {"timm_pool": "map", "timm_proj": "none"},
    "text_cfg": {
        "no_causal_mask": True,
        "pool_type": "last",
        "tokenizer_kwargs": {"clean": "canonicalize"},
    },
}


@dataclass(frozen=True)
class TextTowerConfig:
    context_length: int
    width: int
    head_count: int
    layer_count: int
    mlp_width: int
    norm_epsilon: float
    gelu_approximation: str
    has_projection: bool


@dataclass(frozen=True)
class OpenClipConfig:
    architecture: str  # timm's name for the image tower
    timm_config: dict[str, Any]  # as in `EncoderSpec`
    text_tower: TextTowerConfig


def read_open_clip_config(path: Path) -> OpenClipConfig:
    """Parse the file at `path`.

    Raises:
        WarplabError: If it is invalid, or describes an architecture other than SigLIP.
    """
    try:
        return _parse_config(read_json(path))
    except KeyError as error:
        raise WarplabError(f"{path} cannot be used: it has no field {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise WarplabError(f"{path} cannot be used: {str(error).rstrip('.')}.") from None


def _parse_config(config: dict[str, Any]) -> OpenClipConfig:
    _validate_architecture(model := config["model_cfg"])
    vision, text, preprocessing = model["vision_cfg"], model["text_cfg"], config["preprocess_cfg"]
    resize_mode = preprocessing["resize_mode"]
    input_fields = {
        "input_size": [3, int(vision["image_size"]), int(vision["image_size"])],
        "interpolation": preprocessing["interpolation"],
        "mean": [float(value) for value in preprocessing["mean"]],
        "std": [float(value) for value in preprocessing["std"]],
        "crop_pct": 1.0,
        "crop_mode": CROP_MODE_BY_RESIZE_MODE.get(resize_mode, resize_mode),
        "fixed_input_size": True,
    }
    validate_input_fields(input_fields)
    text_tower = TextTowerConfig(
        context_length=int(text["context_length"]),
        width=int(text["width"]),
        head_count=int(text["heads"]),
        layer_count=int(text["layers"]),
        mlp_width=int(text["width"] * text.get("mlp_ratio", 4)),
        norm_epsilon=float((text.get("norm_kwargs") or {}).get("eps", 1e-5)),
        gelu_approximation=(text.get("act_kwargs") or {}).get("approximate", "none"),
        has_projection=text.get("proj_type") != "none",
    )
    model_args = vision.get("timm_model_kwargs") or {}
    timm_config = {"pretrained_cfg": input_fields, "model_args": dict(model_args)}
    return OpenClipConfig(vision["timm_model_name"], timm_config, text_tower)


def _validate_architecture(model: dict[str, Any]) -> None:
    limitation = (
        "of open_clip's architectures, warplab supports only fixed-size SigLIP and SigLIP 2"
    )
    name = model["vision_cfg"].get("timm_model_name")
    if not (name and name.startswith("vit_") and "_siglip_" in name and is_known_model(name)):
        raise ValueError(f"vision_cfg.timm_model_name is {name}; {limitation}")
    for section, required_values in REQUIRED_VALUES.items():
        for key, expected in required_values.items():
            if (actual := model[section].get(key)) != expected:
                raise ValueError(f"{section}.{key} is {actual}, not {expected}; {limitation}")
