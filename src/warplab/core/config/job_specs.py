"""Each job's config keys and output files, which define its cache key and its DVC stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from warplab.core.config.data import SPLITS
from warplab.core.config.method_specs import (
    METHOD_ARTIFACTS,
    TEACHER_SETTINGS,
    get_initial_model_key,
)
from warplab.core.config.schema import Config
from warplab.core.migrations import drop_added_defaults, format_job_version

MODEL_SETTINGS = (  # config keys whose values are model references
    *("pretrain.init", "pretrain.foundation", *TEACHER_SETTINGS.values()),
    *("evaluate.baseline", "transfer.teacher", "transfer.extra_encoder"),
)
NON_SEMANTIC_KEYS = ("checkpoint_seconds",)  # settings that do not affect results


@dataclass(frozen=True)
class JobSpec:
    config_keys: tuple[str, ...]  # config keys or sections; {method} expands to pretrain.method
    output_files: tuple[str, ...] = ()  # the files in its output directory
    # Increment when the same config and inputs give a different result. No other code change
    # invalidates stored results. The golden results in tests/results.json enforce this.
    version: int = 1

    @property
    def version_tag(self) -> str:
        return format_job_version(self.version)

    def select_settings(self, config: Config) -> dict[str, Any]:
        """Return the settings of `config` that the job reads, except those that have no effect."""
        keys = [key.format(method=config.pretrain.method) for key in self.config_keys]
        selected = config.select_keys(*keys)
        if self is EVALUATE and not config.evaluate.probes:
            del selected["probes"]
        if self is PRETRAIN and get_initial_model_key(config):
            del selected["pretrain"]["backbone"]
        if self is PRETRAIN and get_initial_model_key(config) != "foundation":
            del selected["pretrain"]["foundation"]
        return drop_added_defaults(selected)

    def get_model_references(self, config: Config) -> dict[str, str]:
        """Return the model references that the job reads, keyed by name without the section."""
        prefixes = tuple(f"{key.removesuffix('.{method}')}." for key in self.config_keys)
        return {
            key.partition(".")[2]: model
            for key, model in get_model_references(config).items()
            if f"{key}.".startswith(prefixes)
        }

    def list_varied_models(self, config: Config) -> list[str]:
        """Return the model references in the job's ablation grid or search space."""
        values_by_key: dict[str, list[Any]] = {}
        if "ablate" in self.config_keys:
            values_by_key = config.ablate.grid
        if "tune" in self.config_keys:
            values_by_key = {
                key: dimension.choices or [] for key, dimension in config.tune.space.items()
            }
        return [
            str(model) for key in MODEL_SETTINGS for model in values_by_key.get(key, ()) if model
        ]


def get_backbone_unused_reason(config: Config) -> str | None:
    """Return why `pretrain.backbone` is ignored and how to fix that, or None if it is used."""
    match get_initial_model_key(config):
        case "init":
            return "the network comes from pretrain.init; change that, or set it to null"
        case "foundation":
            return (
                f"{config.pretrain.method} takes the network from pretrain.foundation; "
                "change that, or set pretrain.method=warp"
            )
        case _:
            return None


def get_model_references(config: Config) -> dict[str, str]:
    """Return the value of each key in `MODEL_SETTINGS` that names a model."""
    references: dict[str, Any] = {
        key: reduce(getattr, key.split("."), config) for key in MODEL_SETTINGS
    }
    return {key: model for key, model in references.items() if model and model != "auto"}


def drop_non_semantic_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` without the keys that cannot affect a result."""
    return {
        key: drop_non_semantic_keys(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key not in NON_SEMANTIC_KEYS
    }


_RUN_FILES = ("run.json", "metrics.json")
_TRAINING_FILES = (*_RUN_FILES, "details.json", "history.json", "encoder.safetensors", "learnt.npz")
_TABLE_FILES = (*_RUN_FILES, "tables.json")
_SPLIT_FILES = ("images.npy", "labels.npy", "identities.npy", "paths.json")

PREPARE = JobSpec(
    ("data",),
    ("dataset.json", *(f"{split}/{name}" for split in SPLITS for name in _SPLIT_FILES)),
    version=4,
)
PRETRAIN = JobSpec(
    ("seed", "subset", "pretrain", "methods.{method}"),
    (*_TRAINING_FILES, "preview.png", *METHOD_ARTIFACTS),
)
EVALUATE = JobSpec(
    ("seed", "subset", "evaluate", "probes", "pretrain.foundation"),
    (*_RUN_FILES, "details.json", "views.npz"),
    version=5,
)
TRANSFER = JobSpec(
    ("seed", "subset", "transfer", "pretrain.foundation"),
    (*_TRAINING_FILES, "mistakes.npz"),
    version=5,
)
PROBES = JobSpec(("seed", "subset", "probes"), version=2)  # the paper's probes, in `reproduce`
ABLATE = JobSpec(
    ("ablate", "subset", "pretrain", "methods", "evaluate", "probes", "transfer"), _TABLE_FILES
)
REGRESSION_TABLES = ("subset", "pretrain", "methods.regression", "probes", "transfer")
DECOUPLING_TABLE = ("methods.rotnet", "methods.decoupling", "evaluate", "ablate.seeds")
REPRODUCE = JobSpec(
    ("seed", *REGRESSION_TABLES, *DECOUPLING_TABLE), (*_TABLE_FILES, "history.json")
)
TUNE = JobSpec(
    ("seed", "subset", "pretrain", "methods", "tune"),
    (*_TABLE_FILES, "study.json", "best.yaml"),
    version=2,
)
JOBS = {
    "prepare": PREPARE,
    "pretrain": PRETRAIN,
    "evaluate": EVALUATE,
    "transfer": TRANSFER,
    "ablate": ABLATE,
    "reproduce": REPRODUCE,
    "tune": TUNE,
}
