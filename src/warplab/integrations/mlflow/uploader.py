"""Upload run directories to MLflow.

Uploads are idempotent. An MLflow run has a tag with its warplab ID, so it is created once, and a
tag with the digest of its files, so it is updated only when they change. Every step of an update
can be repeated after a failure.
"""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag
from mlflow.entities import Run as MlflowRun

from warplab.core.runs import Run
from warplab.integrations.mlflow.snapshot import PREVIEW, STEP_KEY, Snapshot
from warplab.integrations.mlflow.store import Store
from warplab.integrations.mlflow.ui_tags import COLOR_TAG, build_note_tags, choose_run_color

DIGEST_TAG, PARENT_TAG = "warplab.digest", "mlflow.parentRunId"
EVALUATION_TAG = "warplab.evaluation.run"  # on a pretraining run: its latest evaluation
# Prefixes of the params that a run copies from the run of its input model.
INHERITED_PARAM_PREFIXES = ("about.method", "about.backbone", "pretrain.", "methods.")


class RunUploader:
    """Uploads runs. A run that it has uploaded causes no further request until it changes."""

    def __init__(self, store: Store) -> None:
        self.store, self.client = store, store.client
        self.run_ids: dict[str, str] = {}  # warplab run ID -> MLflow run ID
        self.experiment_ids: set[str] = set()
        self.uploaded: set[tuple[int, str | None]] = set()  # (checksum, parent's MLflow run ID)

    def upload_runs(self, runs: Iterable[tuple[Run, Run | None]]) -> int:
        """Upload the (run, parent) pairs from `find_runs`, and return how many were out of date."""
        upload_count = 0
        for run, parent in _sort_by_dependency(list(runs)):
            try:
                snapshot = Snapshot.from_directory(run.folder)
            except FileNotFoundError:
                continue  # just moved to its final path, where the next poll finds it
            parent_id = self.run_ids.get(parent.record.id) if parent else None
            if (snapshot.checksum, parent_id) not in self.uploaded:
                upload_count += self.upload_snapshot(snapshot, parent_id)
                self.uploaded.add((snapshot.checksum, parent_id))
        return upload_count

    def upload_snapshot(self, snapshot: Snapshot, parent_id: str | None = None) -> bool:
        """Upload `snapshot`, and return whether MLflow was out of date. Skip a deleted run."""
        record = snapshot.record
        with self.store.lock:
            model_id = record.lineage.model_run_id
            model_run = self.store.find_run(model_id) if model_id else None
            pretrain_run = model_run if _is_evaluation_of(snapshot, model_run) else None
            run = self.store.find_run(record.id) or self._create_run(snapshot, pretrain_run)
            run_id = self.run_ids[record.id] = run.info.run_id
            if run.info.lifecycle_stage != "active":
                return False
            self.experiment_ids.add(run.info.experiment_id)
            if pretrain_run and pretrain_run.info.experiment_id == run.info.experiment_id:
                parent_id = pretrain_run.info.run_id
            if parent_id and run.data.tags.get(PARENT_TAG) != parent_id:
                self.client.set_tag(run_id, PARENT_TAG, parent_id)
            if run.data.tags.get(DIGEST_TAG) == snapshot.digest:
                return False

            self._log_summary(snapshot, run, model_run)
            self._log_curves(snapshot, run)
            self._log_artifacts(snapshot, run)
            if pretrain_run and snapshot.status == "FINISHED":
                # The pretraining run has the curves, and the registered version links to it.
                note = build_note_tags(snapshot, pretrain_run, "The evaluation of every layer", run)
                self._log_changes(pretrain_run, snapshot.headlines, {EVALUATION_TAG: run_id} | note)
            if run.info.status != snapshot.status:
                end_time = _to_milliseconds(record.end_time or time.time())
                self.client.set_terminated(run_id, snapshot.status, end_time)
            self.client.set_tag(run_id, DIGEST_TAG, snapshot.digest)  # marks the upload as complete
            return True

    def mark_killed(self) -> None:
        """Set the uploaded runs that are still RUNNING to KILLED, after their process has died."""
        with self.store.lock:
            for run_id in self.run_ids.values():
                info = self.client.get_run(run_id).info
                if (info.status, info.lifecycle_stage) == ("RUNNING", "active"):
                    self.client.set_terminated(run_id, "KILLED")

    def list_ui_instructions(self) -> list[str]:
        return list(map(self.store.format_ui_instructions, sorted(self.experiment_ids)))

    def _create_run(self, snapshot: Snapshot, pretrain_run: MlflowRun | None) -> MlflowRun:
        data = snapshot.record.lineage.data
        start_time = _to_milliseconds(snapshot.record.start_time)
        default_name = f"warplab-{data.name}" if data else "warplab"
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default_name
        experiment_id = self.store.get_or_create_experiment(experiment_name)
        color = choose_run_color(self.client, experiment_id, pretrain_run)
        tags = snapshot.tags | {COLOR_TAG: color}
        return self.client.create_run(experiment_id, start_time, tags, snapshot.name)

    def _log_summary(self, snapshot: Snapshot, run: MlflowRun, model_run: MlflowRun | None) -> None:
        """Log the dataset, params, tags and final metrics. `model_run` made the input model."""
        params, tags = snapshot.params, snapshot.tags
        if model_run:
            tags["warplab.model.run"] = model_run.info.run_id
            for key, value in model_run.data.params.items():
                if key.startswith(INHERITED_PARAM_PREFIXES):
                    params.setdefault(key, value)
        has_scores = snapshot.status == "FINISHED" and snapshot.scores.values
        if has_scores and EVALUATION_TAG not in run.data.tags:
            tags |= build_note_tags(snapshot, run, "The encoder's run", model_run)
        self._log_changes(run, snapshot.metrics, tags)
        new_params = [Param(k, v) for k, v in params.items() if k not in run.data.params]
        self.client.log_batch(run.info.run_id, params=new_params)
        data = snapshot.record.lineage.data
        if data and not (run.inputs and run.inputs.dataset_inputs):
            source, profile = json.dumps({"uri": data.path}), json.dumps(data.counts)
            dataset = Dataset(data.name, data.hash, "local", source, profile=profile)
            self.client.log_inputs(run.info.run_id, [DatasetInput(dataset)])

    def _log_changes(
        self, run: MlflowRun, metrics: Mapping[str, float], tags: Mapping[str, str]
    ) -> None:
        now = _to_milliseconds(time.time())
        self.client.log_batch(
            run.info.run_id,
            [Metric(k, v, now, 0) for k, v in metrics.items() if run.data.metrics.get(k) != v],
            tags=[RunTag(k, v) for k, v in tags.items() if run.data.tags.get(k) != v],
        )

    def _log_curves(self, snapshot: Snapshot, run: MlflowRun) -> None:
        """Log the history rows after the last logged step.

        The timestamp is constant, so that MLflow discards a point that is sent twice.
        """
        timestamp = _to_milliseconds(snapshot.record.start_time)
        last_step = run.data.metrics.get(STEP_KEY, -1)
        points = [
            Metric(key, value, timestamp, int(row[STEP_KEY]))
            for row in snapshot.curves
            if row[STEP_KEY] > last_step
            for key, value in row.items()
        ]
        # MLflow splits the batch into requests. STEP_KEY goes last, so that `last_step` advances
        # only after all other points are stored.
        points.sort(key=lambda point: point.key == STEP_KEY)
        self.client.log_batch(run.info.run_id, points)

    def _log_artifacts(self, snapshot: Snapshot, run: MlflowRun) -> None:
        with TemporaryDirectory() as directory:
            for name, content in snapshot.artifacts.items():
                if name != PREVIEW or self.store.is_local:
                    Path(directory, name).write_bytes(content)
            self.client.log_artifacts(run.info.run_id, directory)


def _sort_by_dependency(runs: list[tuple[Run, Run | None]]) -> list[tuple[Run, Run | None]]:
    """Sort by depth and start time: parents first, and at one depth a model before its users."""
    depths: dict[Path, int] = {}
    for run, parent in runs:
        depths[run.folder] = depths[parent.folder] + 1 if parent else 0
    return sorted(runs, key=lambda pair: (depths[pair[0].folder], pair[0].record.start_time))


def _is_evaluation_of(snapshot: Snapshot, model_run: MlflowRun | None) -> bool:
    """Return whether `snapshot` evaluates the model of `model_run` on its pretraining dataset."""
    if not model_run or model_run.info.lifecycle_stage != "active":
        return False
    tags, model_tags = snapshot.tags, model_run.data.tags
    if (tags["warplab.command"], model_tags.get("warplab.command")) != ("evaluate", "pretrain"):
        return False
    dataset_tags = tags.keys() & {"warplab.data.hash", "warplab.data.images"}
    return any(tags[key] == model_tags.get(key) for key in dataset_tags)


def _to_milliseconds(seconds: float) -> int:
    return int(1000 * seconds)
