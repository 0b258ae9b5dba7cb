"""Ablations: train and evaluate variants of a config over several seeds."""

import json
from itertools import combinations, islice, product
from math import prod
from pathlib import Path
from typing import Any

from warplab.core.config.job_specs import ABLATE, get_backbone_unused_reason, get_model_references
from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.runs import METRICS, Run
from warplab.data.dataset import Dataset
from warplab.experiments import aggregation
from warplab.experiments.grid import Cell, run_grid
from warplab.models.resolver import ModelResolver

Variants = dict[str, dict[str, Any]]  # variant name: config overrides
TRANSFORMS = ("rotation", "translation", "scale")
LOSS_TERMS = {"Lc": "lambda_c", "Lr": "lambda_r", "Ln": "lambda_n"}
VARIABLE_SECTIONS = tuple(section for section in ABLATE.config_keys if section != "ablate")
MAX_CELLS = 10_000


def _build_subset_variants(config: Config, method: str, keys: dict[str, str]) -> Variants:
    """Return a variant for each non-empty subset of `keys`, with the other settings set to 0."""
    for key in keys.values():
        if not getattr(getattr(config.methods, method), key):
            raise WarplabError(
                f"methods.{method}.{key} is 0, so it cannot be ablated; set it above 0."
            )
    return {
        "+".join(enabled): {"pretrain.method": method}
        | {f"methods.{method}.{key}": 0.0 for name, key in keys.items() if name not in enabled}
        for size in range(1, len(keys) + 1)
        for enabled in combinations(keys, size)
    }


def build_transform_variants(config: Config) -> Variants:
    return _build_subset_variants(config, "regression", {name: name for name in TRANSFORMS})


def build_variants(config: Config) -> Variants:
    """Return the variants of `ablate.grid`, or of `ablate.preset` if the grid is empty."""
    if config.ablate.grid:
        return _build_grid_variants(config)
    if config.ablate.preset == "transforms":
        return build_transform_variants(config)
    variants = _build_subset_variants(config, "decoupling", LOSS_TERMS)
    return variants | {"Lc+Lr+Ln, no PU": variants["Lc+Lr+Ln"] | {"methods.decoupling.pu": False}}


def _build_grid_variants(config: Config) -> Variants:
    grid = config.ablate.grid
    for key, values in grid.items():
        apply_overrides(config, {key: values[0]})  # raises if `key` is unknown
        if key.partition(".")[0] not in VARIABLE_SECTIONS:
            raise WarplabError(
                f"ablate.grid cannot vary {key}, only keys under {', '.join(VARIABLE_SECTIONS)}."
            )
    if prod(map(len, grid.values())) * len(config.ablate.seeds) > MAX_CELLS:
        raise WarplabError(f"ablate.grid has more than {MAX_CELLS:,} cells; try `warplab tune`.")
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    if "pretrain.backbone" in grid:
        points_without_backbone = [
            point for point in points if get_backbone_unused_reason(apply_overrides(config, point))
        ]
        if len(points_without_backbone) == len(points):
            reason = get_backbone_unused_reason(apply_overrides(config, points[0]))
            raise WarplabError(f"ablate.grid varies pretrain.backbone, but {reason}.")
        for point in points_without_backbone:  # equal names merge these into one variant
            del point["pretrain.backbone"]
    return {
        ", ".join(f"{key}={_format_value(value)}" for key, value in point.items()): point
        for point in points
    }


def run_variants(
    config: Config,
    variants: Variants,
    data: Path,
    output_directory: Path,
    workers: int,
    resolver: ModelResolver,
) -> aggregation.RunsByVariant:
    """Return each variant's evaluation runs, one per seed in `ablate.seeds` that succeeded."""
    seeds = list(dict.fromkeys(config.ablate.seeds))
    varies_transfer = any(
        key.startswith("transfer") for overrides in variants.values() for key in overrides
    )
    cells = [
        Cell(
            apply_overrides(config, overrides, {"seed": seed}),
            "transfer" if varies_transfer else None,
        )
        for overrides in variants.values()
        for seed in seeds
    ]
    results = iter(run_grid(cells, data, output_directory, workers, resolver))
    runs_by_variant = {name: [*filter(None, islice(results, len(seeds)))] for name in variants}
    if not any(runs_by_variant.values()):
        raise WarplabError("Every cell of the grid failed; see the errors above.")
    return runs_by_variant


def ablate(
    config: Config,
    data: Path,
    out: Path,
    workers: int,
    force: bool = False,
    resolver: ModelResolver | None = None,
) -> Run:
    """Run every variant on every seed, and write the aggregated results to `out`."""
    resolver = resolver or ModelResolver()
    variants = build_variants(config)
    configs = [apply_overrides(config, overrides) for overrides in variants.values()]
    _validate_method_keys(config, configs)

    def execute_job(run: Run) -> None:
        (run.folder / METRICS).unlink(missing_ok=True)
        runs_by_variant = run_variants(config, variants, data, run.folder, workers, resolver)
        run.write(
            "tables.json",
            aggregation.build_ablation_tables(runs_by_variant, len(set(config.ablate.seeds))),
        )
        run.write(METRICS, aggregation.aggregate_metrics(runs_by_variant))

    references = (
        reference
        for variant_config in configs
        for reference in get_model_references(variant_config).items()
    )
    models = [resolver(model).path for key, model in references if key != "pretrain.foundation"]
    lineage = Dataset.open(data).lineage
    name = f"ablate-{'grid' if config.ablate.grid else config.ablate.preset}-{lineage.name}"
    request = JobRequest(
        "ablate",
        name,
        ABLATE.select_settings(config),
        {"data": lineage},
        ABLATE.version_tag,
        models,
    )
    return run_cached_job(request, out, execute_job, in_place=True, force=force)


def _validate_method_keys(config: Config, configs: list[Config]) -> None:
    """Raise if `ablate.grid` varies the settings of a method that none of `configs` uses."""
    used_methods = {variant_config.pretrain.method for variant_config in configs}
    for section, method, *_ in (f"{key}.".split(".") for key in config.ablate.grid):
        if section == "methods" and method and method not in used_methods:
            raise WarplabError(
                f"ablate.grid varies methods.{method}; set pretrain.method={method}."
            )


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
