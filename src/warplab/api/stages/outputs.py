"""Outputs of the DVC stages. Their paths are fixed, so they must never overwrite user files."""

from pathlib import Path, PurePath

from warplab.core.atomic_io import has_content, serialize_json, write_json
from warplab.core.config.job_specs import JOBS
from warplab.core.manifest import MANIFEST, Manifest
from warplab.core.output_directory import open_output_directory, validate_file_ownership
from warplab.core.output_file import OutputFile
from warplab.core.results import describe_split
from warplab.core.runs import Run
from warplab.integrations.dvc import paths
from warplab.integrations.dvc.versioning import is_versioned
from warplab.reporting.score_text import METRIC_NAMES

SKIPPED = "skipped.txt"
CURVE_COLUMNS = ("epoch", "loss")


def write_skipped_outputs(
    out: Path, command: str, note: str, marker: PurePath | None = None
) -> str:
    """Write `note` and empty placeholders for a skipped stage's outputs, and return `note`."""
    with open_output_directory(out, command, force=True) as workspace:
        (workspace.directory / SKIPPED).write_text(note + "\n", "utf-8")
        for name in JOBS[command].output_files:  # DVC requires every declared output to exist
            (workspace.directory / name).touch()
    if marker:
        write_json(Path(marker), None)
    return note


def mark_finished(run: Run, marker: PurePath) -> str:
    """Write the ID of `run` to `marker`, and return the run's summary."""
    _add_placeholders(run.folder)
    write_json(Path(marker), run.record.id)
    return describe_run(run)


def describe_run(run: Run) -> str:
    """Return one line with the headline score of `run`. The report stage has the rest."""
    scores = run.scores
    if not (scores.has_labels and (estimate := scores.get_headline())):
        return f"Wrote {run.folder}."
    split_text = describe_split(scores.split, estimate.image_count)
    return f"{METRIC_NAMES[scores.probe]} {estimate.percent_text} {split_text}."


def _add_placeholders(run_directory: Path) -> None:
    """Create an empty file for each stage output that the job did not write, as DVC requires all.

    The manifest is written first, so that a placeholder is never mistaken for a user's file.
    """
    manifest = Manifest.read(run_directory)
    assert manifest is not None
    missing_files = {
        name: 0 for name in JOBS[manifest.kind].output_files if name not in manifest.files
    }
    if missing_files:
        Manifest(manifest.kind, manifest.files | missing_files).write(run_directory)
        for name in missing_files:
            (run_directory / name).touch()


def check_output_directory(directory: PurePath, command: str) -> Path:
    """Return `directory`, or raise `WarplabError` if `command` would overwrite a user file."""
    validate_file_ownership(
        Path(directory), command, (MANIFEST, *JOBS[command].output_files), "move it away"
    )
    return Path(directory)


def get_output_file(path: PurePath) -> OutputFile:
    return OutputFile(Path(path), paths.COMMAND_BY_FILE.get(path, "stage"), hint="move it away")


def record_if_restored(path: PurePath) -> None:
    """Add the file at `path` to its manifest if it is a version that git or DVC restored."""
    output = get_output_file(path)
    if has_content(output.path) and not output.is_unchanged_output() and is_versioned(output.path):
        output.record_version(output.path)


def check_output_file(path: PurePath) -> OutputFile:
    """Return the output file at `path`, or raise `WarplabError` if a user's file is there."""
    record_if_restored(path)
    output = get_output_file(path)
    output.check()
    return output


def check_curve_file(name: str) -> OutputFile:
    return check_output_file(paths.CURVES / f"{name}.json")


def serialize_loss_curve(run: Run) -> bytes:
    return serialize_json([{key: row[key] for key in CURVE_COLUMNS} for row in run.history])
