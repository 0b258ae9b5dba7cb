"""The search space, and conversion between config overrides and Optuna parameters."""

from functools import reduce
from typing import Any

from optuna import Trial
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from warplab.core.config.job_specs import get_backbone_unused_reason
from warplab.core.config.loading import apply_overrides, list_config_keys
from warplab.core.config.schema import Config
from warplab.core.config.tune import Dimension
from warplab.core.errors import WarplabError
from warplab.integrations.optuna.defaults import COLOR_KEY_SUFFIXES, DEFAULT_SPACES

Overrides = dict[str, Any]  # dotted config key -> value
INITIALIZATION_KEYS = {"pretrain.init", "pretrain.foundation"}
SWITCH_SUFFIX = ".on"  # names the boolean parameter that chooses between a range and 0


def apply_default_space(config: Config, has_color: bool) -> Config:
    """Return `config` with its method's default search space if `tune.space` is empty."""
    if config.tune.space:
        return config
    default_space = DEFAULT_SPACES[config.pretrain.method]
    space = {
        key: value
        for key, value in default_space.items()
        if has_color or not key.endswith(COLOR_KEY_SUFFIXES)
    }
    return apply_overrides(config, {"tune.space": space})


def are_overrides_valid(config: Config, overrides: Overrides) -> bool:
    try:
        apply_overrides(config, overrides)
    except WarplabError:
        return False
    return True


class SearchSpace:
    """The validated `config.tune.space`, as Optuna distributions."""

    def __init__(self, config: Config) -> None:
        self.distributions: dict[str, BaseDistribution] = {}
        for key, dimension in config.tune.space.items():
            if dimension.or_zero:
                self.distributions[key + SWITCH_SUFFIX] = CategoricalDistribution([False, True])
            self.distributions[key] = _build_distribution(key, dimension)
        method_dimension = config.tune.space.get("pretrain.method")
        method_choices = method_dimension.choices if method_dimension else None
        self.methods = sorted({config.pretrain.method, *map(str, method_choices or ())})
        for key in config.tune.space:
            section, _, subkey = key.partition(".")
            if section not in ("pretrain", "methods"):
                raise WarplabError(
                    f"tune.space varies {key}, but only keys under pretrain and methods change "
                    "a trial's result; remove it."
                )
            if section == "methods" and (method := subkey.partition(".")[0]) not in self.methods:
                raise WarplabError(f"tune.space varies {key}; set pretrain.method={method}.")
            if key == "pretrain.backbone":
                _validate_backbone_dimension(config, self.methods)
            if any(other.startswith(f"{key}.") for other in list_config_keys(config)):
                raise WarplabError(f"tune.space varies the section {key}; name one of its keys.")
        self.current_values: Overrides = {
            key: reduce(getattr, key.split("."), config) for key in config.tune.space
        }

    def suggest_overrides(self, trial: Trial) -> Overrides:
        def suggest_value(name: str) -> Any:
            match self.distributions[name]:
                case FloatDistribution(low=low, high=high, log=log):
                    return float(f"{trial.suggest_float(name, low, high, log=log):.4g}")
                case IntDistribution(low=low, high=high, log=log):
                    return trial.suggest_int(name, low, high, log=log)
                case CategoricalDistribution(choices=choices):
                    return trial.suggest_categorical(name, choices)

        return {
            key: suggest_value(key)
            if key + SWITCH_SUFFIX not in self.distributions or suggest_value(key + SWITCH_SUFFIX)
            else 0
            for key in self.current_values
        }

    def get_parameters(self, overrides: Overrides) -> dict[str, Any]:
        """Return the Optuna parameters for `overrides`, omitting values outside the space.

        The current config, which is trial 0, can have such values.
        """
        values = overrides | {key + SWITCH_SUFFIX: bool(value) for key, value in overrides.items()}
        return {
            name: values[name]
            for name, distribution in self.distributions.items()
            if _contains_value(distribution, values[name])
        }


def _validate_backbone_dimension(config: Config, methods: list[str]) -> None:
    if conflicting_keys := {*config.tune.space} & INITIALIZATION_KEYS:
        raise WarplabError(
            f"tune.space varies pretrain.backbone, which {min(conflicting_keys)} overrides; "
            "remove one of them."
        )
    reasons = [
        get_backbone_unused_reason(apply_overrides(config, {"pretrain.method": name}))
        for name in methods
    ]
    if all(reasons):
        raise WarplabError(f"tune.space varies pretrain.backbone, but {reasons[0]}.")


def _build_distribution(key: str, dimension: Dimension) -> BaseDistribution:
    def validate_values(values: list[Any]) -> None:
        try:
            for value in values:
                # Use the default config: other keys of the user's config may be varied too.
                apply_overrides(Config(), {key: value})
        except WarplabError as error:
            raise WarplabError(f"In tune.space: {error}") from None

    low, high = dimension.low, dimension.high
    if low is None or high is None:
        validate_values(dimension.choices or [])
        return CategoricalDistribution(dimension.choices or [])
    zero = [0] if dimension.or_zero else []
    if low.is_integer() and high.is_integer() and not are_overrides_valid(Config(), {key: high}):
        validate_values([int(low), int(high), *zero])  # an integer setting
        return IntDistribution(int(low), int(high), dimension.log)
    validate_values([low, high, *zero])
    return FloatDistribution(low, high, dimension.log)


def _contains_value(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return isinstance(value, int | float) and distribution.low <= value <= distribution.high
    return isinstance(distribution, CategoricalDistribution) and value in distribution.choices
