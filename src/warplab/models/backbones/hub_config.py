"""The config.json of a Hub directory, interpreted as timm's `local-dir:` source interprets it."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from timm.data.config import resolve_data_config
from timm.models import PretrainedCfg
from timm.models._hub import load_model_config_from_path
from timm.models._input import _NON_MODEL_ARG_KEYS

from warplab.core.atomic_io import has_fields
from warplab.core.errors import WarplabError
from warplab.models.backbones.timm_registry import get_timm_config, is_known_model

CROP_MODES = ("center", "squash", "border")
DATA_FIELDS = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
IGNORED_MODEL_ARGS = _NON_MODEL_ARG_KEYS | {"num_classes"}  # a backbone has no classifier


@dataclass(frozen=True)
class HubConfig:
    architecture: str  # with its tag, if timm has that tag
    # None if timm's registry entry for `architecture` gives the same network and preprocessing.
    # Otherwise "pretrained_cfg" has the fields that decide those, and "model_args" the arguments.
    timm_config: dict[str, Any] | None
    license: str | None


def read_hub_config(weights_path: Path) -> HubConfig | None:
    """Return the configuration of a Hub directory's weights file, or None for any other file.

    Raises:
        WarplabError: If timm rejects config.json, or if a backbone cannot follow it.
    """
    path = weights_path.with_name("config.json")
    if weights_path.stem not in ("model", "pytorch_model") or not has_fields(path, "architecture"):
        return None
    try:
        return _parse_config(path.parent)
    except (TypeError, ValueError, AttributeError) as error:
        raise WarplabError(f"{path} cannot be used: {str(error).rstrip('.')}.") from None


def _parse_config(directory: Path) -> HubConfig:
    fields, architecture, model_args = load_model_config_from_path(directory)
    config = PretrainedCfg(**fields)
    tagged_name = f"{architecture}.{config.tag}"
    name = tagged_name if is_known_model(tagged_name) else str(architecture)
    registry_fields = _get_input_fields(get_timm_config(name))
    model_args = {key: value for key, value in model_args.items() if key not in IGNORED_MODEL_ARGS}
    if not model_args and fields.keys().isdisjoint(DATA_FIELDS):  # it only names a registry entry
        return HubConfig(name, None, config.license)
    input_fields = _get_input_fields(config)
    if not model_args and input_fields == registry_fields:
        return HubConfig(name, None, config.license)
    validate_input_fields(input_fields)
    return HubConfig(
        name, {"pretrained_cfg": input_fields, "model_args": model_args}, config.license
    )


def _get_input_fields(config: PretrainedCfg) -> dict[str, Any]:
    """Return the fields that describe the input, as JSON values, with timm's defaults."""
    fields: dict[str, Any] = resolve_data_config(pretrained_cfg=asdict(config))  # type: ignore[no-untyped-call]
    fields["input_size"] = list(fields["input_size"])
    for key in ("mean", "std"):
        values = [float(value) for value in fields[key]]
        fields[key] = 3 * values if len(values) == 1 else values
    return fields | {"fixed_input_size": bool(config.fixed_input_size)}


def validate_input_fields(fields: dict[str, Any]) -> None:
    channel_count, height, width = fields["input_size"]
    mean, std = fields["mean"], fields["std"]
    filters = [member.name.lower() for member in Image.Resampling]
    requirements = {
        "input_size": (channel_count == 3 and height == width, "3 channels and equal sides"),
        "mean": (len(mean) == 3 and all(map(math.isfinite, mean)), "1 or 3 finite values"),
        "std": (len(std) == 3 and all(0 < s < math.inf for s in std), "1 or 3 positive values"),
        "crop_pct": (0 < fields["crop_pct"] <= height, "a positive fraction"),
        "crop_mode": (fields["crop_mode"] in CROP_MODES, f"one of {', '.join(CROP_MODES)}"),
        "interpolation": (fields["interpolation"] in filters, f"one of {', '.join(filters)}"),
    }
    for key, (is_valid, requirement) in requirements.items():
        if not is_valid:
            raise ValueError(f"{key} is {fields[key]}, and warplab requires {requirement}")
