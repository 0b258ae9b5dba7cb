"""Choose the encoders of a pipeline that should give the best classifier."""

from collections.abc import Sequence
from typing import Any

from warplab.core.config.loading import apply_overrides, load_recipe_layers
from warplab.core.config.schema import Config
from warplab.core.errors import WeightsUnavailableError
from warplab.models.resolver import ModelResolver

DEFAULT_RECIPE = "own-images"
FALLBACK_METHOD = "warp"  # trains from scratch, and is far weaker than a foundation model


def select_default_encoders(config: Config, resolver: ModelResolver) -> Config:
    """Return `config` set to select the best encoder, by default among those of DEFAULT_RECIPE.

    The schema's own defaults compare the papers' methods from scratch, which gives a far weaker
    classifier. A changed `compare` is kept, and otherwise a changed `pretrain.method` runs alone.
    """
    defaults = Config()
    recipe = apply_overrides(defaults, *load_recipe_layers(DEFAULT_RECIPE))
    is_method_changed = config.pretrain.method != defaults.pretrain.method
    preferred_method = (config if is_method_changed else recipe).pretrain.method
    if config.compare != defaults.compare:
        methods: Sequence[str] = config.compare
    else:
        methods = (
            [preferred_method] if is_method_changed else list_default_methods(config, resolver)
        )
    overrides: dict[str, Any] = {
        "compare": methods,
        "choose": "best",
        "pretrain.method": preferred_method,
    }
    if "frozen" in methods:
        # `adapt` can run at the recipe's lower resolution, as `frozen` sees the fine details.
        changed_keys = config.methods.adapt.model_dump(exclude_defaults=True)
        recipe_settings = recipe.methods.adapt.model_dump(exclude_defaults=True)
        overrides["methods"] = {"adapt": recipe_settings | changed_keys}
    return apply_overrides(config, overrides)


def list_default_methods(config: Config, resolver: ModelResolver) -> list[str]:
    """Return the methods of DEFAULT_RECIPE, with FALLBACK_METHOD if they may be unable to run."""
    if not (initial_model := config.pretrain.init or config.pretrain.foundation):
        return [FALLBACK_METHOD]
    methods = apply_overrides(Config(), *load_recipe_layers(DEFAULT_RECIPE)).compare
    try:
        resolver.get_hash(initial_model)
    except WeightsUnavailableError:
        return [*methods, FALLBACK_METHOD]
    return [*methods]
