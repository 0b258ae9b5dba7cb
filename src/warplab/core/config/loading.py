"""Merge the config layers: defaults < params.yaml < recipe < params file < overrides."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from warplab.core.config.data import CLASS_NAMES_KEY
from warplab.core.config.job_specs import MODEL_SETTINGS
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError

RECIPES = Path(__file__).parent / "recipes"


def load_config(
    overrides: Mapping[str, Any] | Sequence[str] = (),
    recipe: str | None = None,
    params: Path | str | None = None,
) -> Config:
    """Return the effective config for the working directory.

    Each layer overrides the previous one: the defaults, `params.yaml` in the working directory,
    `recipe`, `params` and `overrides`.

    Args:
        overrides: A mapping from dotted or nested keys to values, or `key=value` strings.
        recipe: The name of a built-in recipe, such as "own-images".
        params: The path of a YAML file of settings.

    Returns:
        The validated, immutable config.

    Raises:
        WarplabError: If a key or the recipe is unknown, a value is invalid, or a file is missing
            or is not valid YAML.
    """
    layers = [read_yaml(Path("params.yaml"))] if Path("params.yaml").is_file() else []
    layers += load_recipe_layers(recipe) if recipe else []
    layers += [read_yaml(Path(params))] if params else []
    if isinstance(overrides, Mapping):
        return apply_overrides(Config(), *layers, overrides)
    return apply_overrides(Config(), *layers, *map(_parse_assignment, overrides))


def apply_overrides(config: Config, *layers: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with `layers` (nested or dotted keys) merged in order."""
    values = config.model_dump()
    for layer in layers:
        _merge_layer(config, values, layer, "")
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise WarplabError(_format_validation_error(error, values)) from None


def load_recipe_layers(name: str) -> list[Mapping[str, Any]]:
    """Return the config layers of the recipe `name`, with those that it extends first."""
    names = sorted(file.stem for file in RECIPES.glob("*.yaml"))
    if name not in names:
        raise WarplabError(f"There is no recipe {name!r}; choose from {', '.join(names)}.")
    layer = dict(read_yaml(RECIPES / f"{name}.yaml"))
    return [*(load_recipe_layers(layer.pop("extends")) if "extends" in layer else []), layer]


def read_yaml(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise WarplabError(f"There is no settings file {path}.")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict | None):
        raise WarplabError(f"{path} must be a YAML mapping of settings, like params.yaml.")
    return values or {}


def list_config_keys(section: BaseModel, prefix: str = "") -> Iterator[str]:
    for name, value in section:
        yield prefix + name
        if isinstance(value, BaseModel):
            yield from list_config_keys(value, f"{prefix}{name}.")


def _parse_yaml(text: str | bytes, source_name: str, key: str = "") -> Any:
    """Parse `text`, which is the value of the dotted `key`, or by default a whole settings file."""
    yaml = YAML(typ="safe", pure=True)
    try:
        if (node := yaml.compose(text)) is None:
            return None
        _tag_class_names_as_strings(node, key)
        return yaml.constructor.construct_document(node)
    except (YAMLError, ValueError, TypeError) as error:
        raise WarplabError(
            f"{source_name} is not valid YAML: {' '.join(str(error).split())}"
        ) from None


def _tag_class_names_as_strings(node: Node, key: str) -> None:
    """Keep class names such as `07`, `1.10`, `true` and `null` as written. `node` is at `key`."""
    if key == CLASS_NAMES_KEY and isinstance(node, MappingNode | SequenceNode):
        for item in node.value:
            name_node = item[0] if isinstance(node, MappingNode) else item
            if isinstance(name_node, ScalarNode):
                name_node.tag = "tag:yaml.org,2002:str"
    elif isinstance(node, MappingNode) and CLASS_NAMES_KEY.startswith(key):
        for key_node, value_node in node.value:
            if isinstance(key_node, ScalarNode) and key_node.value:
                subkey = f"{key}.{key_node.value}" if key else key_node.value
                _tag_class_names_as_strings(value_node, subkey)


def _parse_assignment(text: str) -> dict[str, Any]:
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise WarplabError(f"--set takes key=value, not {text!r}.")
    # A path such as "2024" or "scans #2" must not be read as YAML.
    is_path = key in ("data.source", *MODEL_SETTINGS) and value != "null"
    return {key: value if is_path else _parse_yaml(value, f"--set {text}", key)}


def _merge_layer(
    section: BaseModel, values: dict[str, Any], layer: Mapping[str, Any], prefix: str
) -> None:
    for key, value in layer.items():
        name, _, subkey = str(key).partition(".")
        if name not in type(section).model_fields:
            raise WarplabError(_format_unknown_key_error(f"{prefix}{key}"))
        current = getattr(section, name)
        if isinstance(current, BaseModel):
            sublayer = {subkey: value} if subkey else value
            if not isinstance(sublayer, Mapping | None):
                example_key = next(list_config_keys(current, f"{prefix}{name}."), None)
                hint = (
                    f"set one of its keys, such as {example_key}"
                    if example_key
                    else "it has no settings"
                )
                raise WarplabError(f"{prefix}{name} is a section; {hint}.")
            _merge_layer(current, values[name], sublayer or {}, f"{prefix}{name}.")
        elif subkey and isinstance(values[name], dict):
            values[name] = {**values[name], subkey: value}
        elif subkey:
            raise WarplabError(_format_unknown_key_error(f"{prefix}{key}"))
        else:
            values[name] = value
            if name == "epochs" and "minutes" in values and "minutes" not in layer:
                values["minutes"] = None  # `epochs` overrides an earlier layer's `minutes`


def _format_unknown_key_error(key: str) -> str:
    def compute_similarity(valid_key: str) -> float:
        leaf_matcher = SequenceMatcher(None, key.rpartition(".")[2], valid_key.rpartition(".")[2])
        return SequenceMatcher(None, key, valid_key).ratio() + leaf_matcher.ratio()

    closest_key = max(list_config_keys(Config()), key=compute_similarity)
    return f"There is no setting {key}; did you mean {closest_key}?"


def _format_validation_error(error: ValidationError, values: Any) -> str:
    errors = error.errors()
    path: list[str | int] = []
    for part in errors[0]["loc"]:  # for a union, the last part is the member's name
        if isinstance(part, int) or (isinstance(values, dict) and part in values):
            values = values[part]
            path.append(part)
    messages = [
        entry["msg"].removeprefix("Value error, ").replace("Input should", "should")
        for entry in errors
        if list(entry["loc"][: len(path)]) == path
    ]
    key = ".".join(map(str, path))
    # The messages about class names quote the invalid name, as the list may be long.
    omits_value = isinstance(values, dict) or key == CLASS_NAMES_KEY
    value_clause = "" if omits_value else f" is {values!r}, but"
    return f"{key}{value_clause} {', or '.join(dict.fromkeys(messages))}."
