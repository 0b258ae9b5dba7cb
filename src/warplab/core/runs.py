"""The run directory: a job's config, inputs and results. MLflow only mirrors it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from warplab.core.atomic_io import has_content, has_fields, read_json, write_json
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file
from warplab.core.manifest import MANIFEST
from warplab.core.migrations import migrate_details
from warplab.core.output_directory import get_work_directory
from warplab.core.results import EvaluationResults
from warplab.core.run_details import PretrainingMetrics, RunDetails, TrialMetrics
from warplab.core.run_record import RunRecord

Row = dict[str, float]  # one point of a curve; always has "step"

RECORD, WEIGHTS = "run.json", "encoder.safetensors"
METRICS, DETAILS = "metrics.json", "details.json"
# The output directory of `warplab train` is usable as a MODEL: it stands for this subdirectory.
TRAIN_COMMAND, CLASSIFIER_DIRECTORY = "train", "classifier"
# Other tools also write files named run.json.
REQUIRED_FIELDS = ("format_version", "id", "key", "lineage")


@dataclass
class Run:
    """A job's output directory, with `run.json` and usually `metrics.json` and `history.json`.

    Attributes:
        folder: The directory.
        record: The content of run.json: the run's ID, status, settings and lineage.
        state: The checkpoint directory, while the job is running.
    """

    folder: Path
    record: RunRecord
    state_directory: Path | None = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not is_run(folder):
            if (folder / MANIFEST).exists() and has_content(folder / RECORD):
                read_json(folder / RECORD)  # warplab wrote it, so raise the parse error
            raise WarplabError(f"{folder} is not a run directory: it has no warplab run.json.")
        return cls(folder, RunRecord.from_stored(read_json(folder / RECORD), folder / RECORD))

    @property
    def is_published(self) -> bool:
        """Whether the run has finished and has been moved out of the work directory."""
        return self.record.status == "finished" and not self.folder.match(".*.warplab/*/*")

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json. `scores` and the `*_metrics` properties are typed views."""
        metrics: dict[str, Any] = self.read(METRICS, {})
        return metrics

    @property
    def pretraining_metrics(self) -> PretrainingMetrics:
        return PretrainingMetrics.from_stored(self.metrics, self.folder / METRICS)

    @property
    def trial_metrics(self) -> TrialMetrics:
        return TrialMetrics.from_stored(self.metrics, self.folder / METRICS)

    @property
    def details(self) -> RunDetails:
        stored = migrate_details(self.read(DETAILS, {}))
        return RunDetails.from_stored(stored, self.folder / DETAILS)

    @property
    def scores(self) -> EvaluationResults:
        return EvaluationResults.from_metrics(self.metrics, self.details)

    @property
    def weights_hash(self) -> str | None:
        """The hash of the weights that the run produced, or else of those that it evaluated."""
        if (file := self.folder / WEIGHTS).exists():
            return hash_file(file)
        model = self.record.lineage.model
        return model.hash if model else None

    @property
    def history(self) -> list[Row]:
        rows: list[Row] = self.read("history.json", [])
        return rows

    def read(self, name: str, default: Any = None) -> Any:
        return read_json(self.folder / name) if (self.folder / name).exists() else default

    def write(self, name: str, value: object) -> None:
        write_json(self.folder / name, value)

    def update(self, **fields: object) -> None:
        """Assign `fields` of `record`, by attribute name, and write run.json."""
        for name, value in fields.items():
            if name not in RunRecord.model_fields:  # it would be stored as an extra key
                raise AttributeError(f"RunRecord has no field {name!r}.")
            setattr(self.record, name, value)
        self.write(RECORD, self.record)


def is_run(directory: Path) -> bool:
    return has_fields(directory / RECORD, *REQUIRED_FIELDS)


def find_runs(out: Path) -> Iterator[tuple[Run, Run | None]]:
    """Yield (run, parent run) for every run at or under `out`, including unfinished ones.

    Parents are yielded before their children.
    """
    runs: dict[Path, Run] = {}
    for root in (out, get_work_directory(out)):
        for directory, subdirectories, files in os.walk(root):
            path = Path(directory)
            subdirectories[:] = sorted(
                name for name in subdirectories if _can_contain_runs(path / name)
            )
            if RECORD not in files:
                continue
            try:
                runs[path] = Run.open(path)
            except (FileNotFoundError, WarplabError):
                if is_run(path) or (MANIFEST in files and has_content(path / RECORD)):
                    raise
                continue  # another tool's file, or a run that was published during the walk
            parent_run = next((runs[parent] for parent in path.parents if parent in runs), None)
            yield runs[path], parent_run


def _can_contain_runs(directory: Path) -> bool:
    if directory.name.startswith("."):
        return directory.name.endswith(".warplab")
    return directory.name != "mlruns" and not (directory / "pyvenv.cfg").exists()
