"""Look up timm's model names and configs, and download their weights."""

import re
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from timm.models import get_pretrained_cfg

from warplab.core.config.schema import TIMM
from warplab.core.errors import WarplabError
from warplab.core.huggingface import download_model_file


def get_timm_config(name: str, timm_config: dict[str, Any] | None = None) -> Any:
    """Return the PretrainedCfg of `architecture[.tag]`, overridden by `timm_config`'s fields."""
    if not is_known_model(name):
        closest_name = find_closest_model_name(name, pretrained="." in name)
        hint = f"did you mean {TIMM}{closest_name}?" if closest_name else "see timm.list_models()."
        raise WarplabError(f"timm {timm.__version__} has no model {name}; {hint}")
    config = get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return replace(config, **timm_config["pretrained_cfg"]) if timm_config else config


def find_closest_model_name(text: str, pretrained: bool) -> str | None:
    """Return the shortest model name with all the words of `text`, or else a fuzzy match."""
    names, query = timm.list_models(pretrained=pretrained), text.rpartition("/")[2].lower()
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])-(?=\d)", "", query))  # as in resnet-50
    word_matches = [name for name in names if words and set(words) <= set(re.split("[_.]", name))]
    matches = sorted(word_matches, key=len) or get_close_matches(query, names, 1, cutoff=0.8)
    return str(matches[0]) if matches else None


def infer_architecture(weights: Path) -> str | None:
    """Return the longest timm model name in the file name of `weights`, or None."""
    filename = weights.name.lower()
    model_names = (*timm.list_models(), *timm.list_models(include_tags=True))
    matches = [
        name
        for name in model_names
        if name in filename and re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", filename)
    ]
    return max(matches, key=len, default=None)


def download_weights(name: str) -> tuple[str, Path, str | None]:
    """Return the tagged model name, the weights' path in the Hub cache, and their license."""
    config = get_timm_config(name)
    if not config.hf_hub_id:
        raise WarplabError(
            f"{TIMM}{name} has no pretrained weights on the Hub; give a weights file with that "
            "name, or train it from scratch with pretrain.backbone."
        )
    filename = config.hf_hub_filename or "model.safetensors"
    alternative = "a weights file with that name"
    weights = download_model_file(config.hf_hub_id, filename, TIMM + name, alternative)
    tagged_name = f"{name.partition('.')[0]}.{config.tag}" if config.tag else name
    return tagged_name, weights, config.license


def is_known_model(name: str) -> bool:
    if not timm.is_model(name):
        return False
    return "." not in name or name in timm.list_models(name.partition(".")[0], include_tags=True)
