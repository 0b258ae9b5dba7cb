"""The DVC stages: each calls one step of the pipeline, and writes the extra files that DVC needs.

Each stage returns the text to print.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import warplab
from warplab.api.run_context import open_run_context
from warplab.api.stages.outputs import (
    SKIPPED,
    check_curve_file,
    check_output_directory,
    check_output_file,
    describe_run,
    mark_finished,
    serialize_loss_curve,
    write_skipped_outputs,
)
from warplab.core.atomic_io import read_json, serialize_json, write_json
from warplab.core.config.schema import Config
from warplab.core.errors import StepSkippedError
from warplab.core.hashing import hash_file, hash_json
from warplab.core.runs import RECORD, is_run
from warplab.integrations.dvc import paths, versioning
from warplab.integrations.dvc.metrics import build_metrics
from warplab.integrations.dvc.registration import get_registration_skip_reason
from warplab.integrations.dvc.workspace import (
    is_experiment_copy,
    resolve_data_paths,
    resolve_model_paths,
)
from warplab.models.resolver import ModelResolver
from warplab.pipeline.steps import (
    Pipeline,
    PipelineDirectories,
    build_encoder_configs,
)

DIRECTORIES = PipelineDirectories(
    Path(paths.DATA), Path(paths.PRETRAIN), Path(paths.EVALUATE), Path(paths.TRANSFER)
)
SUMMARY_FOOTER = f"""\
Run those commands with warplab's environment active.
The figures are in {paths.REPORT}. For other images, set data.source in params.yaml."""
BRIEF_FOOTER = f"More is in {paths.SUMMARY} and {paths.REPORT}."
# `make run` sets this variable, because it prints the summary itself, after DVC's last lines.
QUIET_SUMMARY_VARIABLE = "WARPLAB_QUIET_SUMMARY"


def prepare(config: Config) -> str:
    config = resolve_model_paths(resolve_data_paths(config))
    out = check_output_directory(DIRECTORIES.data, "prepare")
    image_hashes = warplab.prepare(None, out, config, force=True).info.image_hashes
    assert image_hashes is not None
    write_json(Path(paths.IMAGE_SET), image_hashes)
    return ""


def pretrain(config: Config, method: str) -> str:
    out = check_output_directory(DIRECTORIES.pretrain / method, "pretrain")
    curve_file, marker = check_curve_file(method), paths.PRETRAINED / method
    try:
        with _open_tracked_pipeline(config, out) as pipeline:
            run = pipeline.pretrain_encoder(method)
            check_output_directory(DIRECTORIES.classifier, "transfer")
            pipeline.fit_preliminary_classifier(method)
    except StepSkippedError as error:
        curve_file.write(serialize_json([]))
        return write_skipped_outputs(out, "pretrain", str(error), marker)
    curve_file.write(serialize_loss_curve(run))
    return mark_finished(run, marker)


def evaluate(config: Config, method: str) -> str:
    out = check_output_directory(DIRECTORIES.evaluate / method, "evaluate")
    marker = paths.EVALUATED / method
    try:
        with _open_tracked_pipeline(config, out) as pipeline:
            run = pipeline.evaluate_encoder(method)
    except StepSkippedError as error:
        return write_skipped_outputs(out, "evaluate", str(error), marker)
    return mark_finished(run, marker)


def choose(config: Config) -> str:
    """Record the encoders that the transfer stage selects from, the preferred one first."""
    names = _create_pipeline(config).list_candidate_encoders()
    run_hashes = [hash_file(DIRECTORIES.pretrain / name / RECORD) for name in names]
    candidates = {"method": names[0], "among": names, "run": hash_json(run_hashes)}
    check_output_file(paths.CHOSEN).write(serialize_json(candidates))
    if len(names) == 1 and names[0] != config.pretrain.method:
        return (
            f"pretrain.method is {config.pretrain.method}, which has no encoder, so transfer "
            f"starts from {names[0]}."
        )
    return ""


def transfer(config: Config) -> str:
    out = check_output_directory(DIRECTORIES.classifier, "transfer")
    curve_file = check_curve_file("transfer")
    try:
        with _open_tracked_pipeline(config, out) as pipeline:
            run = pipeline.fit_classifier(read_json(Path(paths.CHOSEN))["among"])
    except StepSkippedError as error:
        curve_file.write(serialize_json([]))
        return write_skipped_outputs(out, "transfer", str(error))
    curve_file.write(serialize_loss_curve(run))
    return describe_run(run)


def register(config: Config) -> str:
    from warplab.integrations.mlflow.result import (
        format_registration_warnings,
        serialize_registrations,
    )

    pipeline, output_file = _create_pipeline(config), check_output_file(paths.REGISTRATION)
    if config.tracking:  # in a fresh clone, MLflow lacks the evaluation runs of these models
        warplab.sync(pipeline.list_run_directories())
    if skip_reason := get_registration_skip_reason(config):
        output_file.write(serialize_registrations([]))
        return skip_reason
    # Without labels, the first becomes the champion.
    models = [DIRECTORIES.pretrain / name for name in pipeline.list_trained_encoders()]
    if is_run(DIRECTORIES.classifier):
        models.append(DIRECTORIES.classifier)
    results = warplab.register(models, DIRECTORIES.data, out=output_file.path, config=config)
    return format_registration_warnings(results, DIRECTORIES.data)


def report(config: Config) -> str:
    from warplab.api.reports import write_report

    report_file, metrics_file, summary_file = map(
        check_output_file, (paths.REPORT, paths.METRICS, paths.SUMMARY)
    )
    run_directories = _create_pipeline(config).list_run_directories()
    runs, summary, brief_summary = write_report(
        run_directories, report_file.path, stage_config=config
    )
    metrics_file.write(serialize_json(build_metrics(runs)))
    skip_note_files = (DIRECTORIES.pretrain / method / SKIPPED for method in config.compare)
    skip_notes = [file.read_text("utf-8").strip() for file in skip_note_files if file.exists()]
    text = "\n\n".join([summary, *skip_notes, SUMMARY_FOOTER]) + _format_inference_hint(config)
    summary_file.write(f"{text}\n".encode())
    if os.environ.get(QUIET_SUMMARY_VARIABLE):
        return ""
    return "\n".join([brief_summary, *skip_notes, BRIEF_FOOTER])


def version(_: Config, result: str) -> str:
    result_path = paths.RESULTS[result]
    return f"To keep this version of {result_path}, commit {versioning.commit_result(result)}."


def _create_pipeline(config: Config, resolver: ModelResolver | None = None) -> Pipeline:
    # `check_output_directory` has ensured that `force` overwrites none of the user's files.
    encoder_configs, resolver = build_encoder_configs(config), resolver or ModelResolver()
    return Pipeline(config, encoder_configs, DIRECTORIES, resolver, force=True)


@contextmanager
def _open_tracked_pipeline(config: Config, out: Path) -> Iterator[Pipeline]:
    """Yield the project's pipeline, while the run directory `out` is mirrored to MLflow."""
    with open_run_context(resolve_model_paths(config), out) as (config, resolver):
        yield _create_pipeline(config, resolver)


def _format_inference_hint(config: Config) -> str:
    """Return the summary's last lines: the command that applies the classifier, or else an encoder.

    It names the champion, or the run directory if the pipeline registered nothing.
    """
    registrations = []
    if not get_registration_skip_reason(config):
        registrations = read_json(Path(paths.REGISTRATION))["models"]
    if registrations:
        last = registrations[-1]  # the classifier, if there is one
        if not last["champion"]:
            return ""
        model, is_classifier = f"models:/{last['name']}@champion", last["measure"] == "accuracy"
    elif is_classifier := is_run(DIRECTORIES.classifier):
        model = str(paths.TRANSFER)
    else:
        model = str(paths.PRETRAIN / read_json(Path(paths.CHOSEN))["method"])
    condition = ", after `dvc exp apply` of this experiment" if is_experiment_copy() else ""
    if is_classifier:
        command = f"warplab predict {model} IMAGES --out classes.csv"
        return f"\nTo classify images{condition}:\n  {command}"
    return f"\nTo embed images{condition}:\n  warplab embed {model} IMAGES --out embeddings.parquet"
