"""The first DVC stage: validate the config, and hash the dependencies that DVC cannot track."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from warplab.api.run_context import open_resolver
from warplab.api.stages.outputs import get_output_file, record_if_restored
from warplab.core import VERSION
from warplab.core.atomic_io import read_json, write_json
from warplab.core.config.extra_encoder import get_automatic_extra_encoder
from warplab.core.config.job_specs import JOBS, JobSpec, get_model_references
from warplab.core.config.loading import apply_overrides
from warplab.core.config.method_specs import METHOD_SPECS
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError, WeightsUnavailableError
from warplab.core.hashing import hash_json
from warplab.core.manifest import MANIFEST
from warplab.core.redaction import redact_secrets
from warplab.data.readers.source_resolution import contains_source_files, hash_source, locate_source
from warplab.integrations.dvc import paths, versioning
from warplab.integrations.dvc.inputs import link_source_images
from warplab.integrations.dvc.paths import DATA, EVALUATE, PRETRAIN, TRANSFER
from warplab.integrations.dvc.registration import get_registration_skip_reason
from warplab.integrations.dvc.workspace import resolve_data_paths, resolve_model_paths
from warplab.integrations.mlflow.uri import get_tracking_uri
from warplab.models.resolver import ModelResolver

LAYOUT = 3  # increment, here and in the templates, when projects need `warplab init --upgrade`


def source(config: Config, layout: int = 1) -> None:
    """Write each stage's dependency file, whose change makes DVC run that stage again."""
    if layout != LAYOUT:
        raise WarplabError(
            "This project's pipelines are from another release of warplab; run "
            "`warplab init --upgrade` here, which keeps your settings."
        )
    if not config.compare:
        raise WarplabError("compare is empty; list at least one method, such as [regression].")
    model_references = get_model_references(config).values()
    for path in (config.data.source, *config.data.label_tables, *model_references):
        if path:
            _validate_input_path(Path(path), config)
    config = resolve_model_paths(resolve_data_paths(config))
    image_source = locate_source(config.data.source)
    with open_resolver() as resolver:
        # A benchmark dataset needs the foundation model only if a method starts from it.
        methods = {*config.compare, config.pretrain.method}
        uses_foundation = any(METHOD_SPECS[name].uses_foundation for name in methods)
        if not (isinstance(image_source, Path) or uses_foundation):
            config = apply_overrides(config, {"pretrain.foundation": None})
        inputs: dict[str, Any] = {
            name: _describe_job_inputs(job, config, resolver) for name, job in JOBS.items()
        }
        if extra_encoder := get_automatic_extra_encoder(config):
            with suppress(WeightsUnavailableError):  # as for the foundation model
                inputs["transfer"]["models"]["extra_encoder"] = resolver.get_hash(extra_encoder)
    inputs["prepare"]["source"] = hash_source(image_source, config.data.label_tables)
    for file in paths.COMMAND_BY_FILE:  # `report` and `register` do not consult DVC themselves
        record_if_restored(file)
    if skip_reason := get_registration_skip_reason(config):
        # Other values than below, so that both stages run again once registration is enabled.
        inputs["register"], inputs["report"] = skip_reason, [VERSION, skip_reason]
    else:
        inputs["register"] = hash_json(redact_secrets(os.environ.get("MLFLOW_TRACKING_URI", "")))
        inputs["report"] = VERSION
        _delete_stale_registration_files()
    for stage, value in inputs.items():
        write_json(Path(paths.get_inputs_path(stage)), value)
    link_source_images(image_source)
    for result in paths.RESULTS:
        versioning.remove_stale_marker(result)
    Path(paths.CHECKED).write_text("checked")  # pipelines/inputs/dvc.lock has its hash


def _describe_job_inputs(job: JobSpec, config: Config, resolver: ModelResolver) -> dict[str, Any]:
    """Return the version of `job` and the content hashes of its models.

    A path or an alias would not do, because it can later refer to other weights.
    """
    model_hashes = {}
    for key, model in job.get_model_references(config).items():
        # The stages run without the foundation model, and run again once it is available.
        ignored_errors = [WeightsUnavailableError] if key == "foundation" else []
        with suppress(*ignored_errors):
            model_hashes[key] = resolver.get_hash(model)
    # An unavailable model of a variant fails only the pipeline that uses it, which reports why.
    for model in job.list_varied_models(config):
        with suppress(WarplabError):
            model_hashes[model] = resolver(model).hash
    return {"version": job.version, "models": model_hashes}


def _delete_stale_registration_files() -> None:
    """Make a register stage run again if the registry is missing, or if it registered nothing."""
    database = get_tracking_uri()
    is_registry_missing = isinstance(database, Path) and not database.exists()
    for output in map(get_output_file, (paths.REGISTRATION, paths.TUNING_REGISTRATION)):
        if output.is_unchanged_output() and (
            is_registry_missing or not read_json(output.path)["models"]
        ):
            output.path.unlink()


def _validate_input_path(path: Path, config: Config) -> None:
    """Raise `WarplabError` if the input `path` overlaps an output directory of the pipeline."""
    run_directories = (
        parent / method for parent in (PRETRAIN, EVALUATE) for method in config.compare
    )
    for output in map(Path, (DATA, TRANSFER, *run_directories)):
        # Source readers skip warplab's output directories, so a new one would hide its images.
        would_hide_images = not (output / MANIFEST).exists() and contains_source_files(path, output)
        if would_hide_images or path.resolve().is_relative_to(output.resolve()):
            raise WarplabError(
                f"params.yaml names {path} as an input, but the pipeline writes {output}; move "
                "the input elsewhere, or use a copy of it."
            )
