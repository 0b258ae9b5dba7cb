"""Convert a run directory to MLflow params, tags and metrics. Does not import MLflow."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from warplab.core.config.job_specs import JOBS
from warplab.core.manifest import Manifest
from warplab.core.redaction import redact_secrets
from warplab.core.results import EvaluationResults
from warplab.core.run_record import RunRecord
from warplab.core.runs import DETAILS, METRICS, RECORD, Row

MAX_ARTIFACT_BYTES = 2**20
MAX_KEY_LENGTH, MAX_VALUE_LENGTH = 250, 6000  # MLflow's limits
MLFLOW_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}
STEP_KEY = "train/step"  # logged with every history row, so it tracks upload progress
PREVIEW = "preview.png"  # contains training images
MIRRORED_FILES = (DETAILS, "history.json", METRICS, PREVIEW, RECORD, "study.json", "tables.json")


def _list_mirrored_files(run_directory: Path) -> list[Path]:
    """Return the MIRRORED_FILES that warplab wrote in `run_directory`, excluding user files."""
    owned_names: Collection[str] = MIRRORED_FILES  # an unpublished run has no manifest yet
    if manifest := Manifest.read(run_directory):
        if manifest.files:
            owned_names = manifest.files
        elif manifest.kind in JOBS:  # the manifest of a grid or a study lists no files
            owned_names = JOBS[manifest.kind].output_files
    paths = (run_directory / name for name in MIRRORED_FILES if name in owned_names)
    return [path for path in paths if path.exists()]


def _flatten_keys(value: object, separator: str, prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings, joining their keys with `separator` into valid MLflow names."""
    if not isinstance(value, Mapping):
        return {prefix[:MAX_KEY_LENGTH]: value}
    flat: dict[str, Any] = {}
    for key, nested_value in value.items():
        # MLflow also rejects a name that is not a normalized relative path.
        parts = (re.sub(r"[^\w\-. ]", "_", part).strip(".") or "_" for part in str(key).split("/"))
        name = "/".join(parts)
        flat |= _flatten_keys(
            nested_value, separator, f"{prefix}{separator}{name}" if prefix else name
        )
    return flat


def _format_values(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE_LENGTH]
        for key, value in values.items()
        if value is not None
    }


def _filter_finite_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


@dataclass(frozen=True)
class Snapshot:
    """The contents of a run directory's mirrored files at one point in time."""

    _files: dict[str, bytes]  # not yet redacted; read them through `_read_file`

    @classmethod
    def from_directory(cls, run_directory: Path) -> Self:
        """Read the mirrored files of `run_directory`.

        Raise FileNotFoundError if the directory is moved during the read, as happens when a run
        finishes.
        """
        # Read run.json first, so that a "finished" status implies that the other files are final.
        record = (run_directory / RECORD).read_bytes()
        files = {path.name: path.read_bytes() for path in _list_mirrored_files(run_directory)}
        (run_directory / RECORD).stat()
        return cls(files | {RECORD: record})

    def _read_file(self, name: str) -> bytes:
        content = self._files[name]
        return content if name == PREVIEW else redact_secrets(content.decode()).encode()

    def _read_json(self, name: str, default: Any) -> Any:
        return json.loads(self._read_file(name)) if name in self._files else default

    @cached_property
    def record(self) -> RunRecord:
        return RunRecord.from_stored(self._read_json(RECORD, {}), RECORD)

    @cached_property
    def stored_metrics(self) -> dict[str, Any]:
        return dict(self._read_json(METRICS, {}))

    @cached_property
    def scores(self) -> EvaluationResults:
        return EvaluationResults.from_stored(self.stored_metrics, self._read_json(DETAILS, {}))

    @property
    def checksum(self) -> int:
        """Detects a change within this process. Unlike `digest`, it needs no parsing."""
        return hash(tuple(self._files.values()))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(map(self._read_file, self._files))).hexdigest()[:16]

    @property
    def name(self) -> str:
        """The run name without the dataset, which has its own column, plus a short unique ID."""
        name, data = self.record.name, self.record.lineage.data
        if data:
            name = name.removesuffix(f"-{data.name}")
        return f"{name}-{self.record.id[:4]}"

    @property
    def status(self) -> str:
        return MLFLOW_STATUSES.get(self.record.status, "KILLED")

    @property
    def params(self) -> dict[str, str]:
        record, config = self.record, dict(self.record.config)
        if record.resolved_settings is not None:
            section = record.command if record.command in config else "pretrain"
            # For transfer, these are all the settings that applied: a linear head has no epochs.
            configured = {} if section == "transfer" else config.get(section, {})
            config[section] = configured | record.resolved_settings
        elif record.command in ("pretrain", "transfer") and self.status in ("RUNNING", "KILLED"):
            return {}  # params are immutable, so wait until `auto` values are resolved
        # MLflow sorts params by name and plots the first few, so "about" has the key ones.
        settings, details = config.get("pretrain", {}), self.scores.details
        about = {
            "method": settings.get("method", details.method),
            "backbone": settings.get("backbone", details.backbone),
            "served": self.scores.output_name,
        }
        return _format_values(_flatten_keys({"about": about} | config, "."))

    @property
    def tags(self) -> dict[str, str]:
        record, lineage = self.record, self.record.lineage
        tags = lineage.to_stored() | {
            "id": record.id,
            "command": record.command,
            "key": record.cache_key,
            "device": record.device,
            "ranks": record.world_size,
            "pruned": record.pruned,
            "collapsed": self.stored_metrics.get("collapsed"),
        }
        if data := lineage.data:
            image_hash = data.image_hashes.all if data.image_hashes else None
            tags["data"] = {"name": data.name, "hash": data.hash, "images": image_hash}
        source_tags = {
            "mlflow.source.name": f"warplab {record.command}",
            "mlflow.source.type": "LOCAL",
            "mlflow.source.git.commit": lineage.git.commit,
        }
        return _format_values(_flatten_keys(tags, ".", "warplab") | source_tags)

    @property
    def curves(self) -> list[Row]:
        return [
            _filter_finite_numbers(_flatten_keys(row, "/", "train"))
            for row in self._read_json("history.json", [])
        ]

    @property
    def metrics(self) -> dict[str, float]:
        """All metrics but "train", which repeats the last history row, and "collapsed".

        Headline metrics come first, because MLflow plots the first metric.
        """
        other_metrics = {
            k: v for k, v in self.stored_metrics.items() if k not in ("train", "collapsed")
        }
        return self.headlines | _filter_finite_numbers(_flatten_keys(other_metrics, "/"))

    @property
    def headlines(self) -> dict[str, float]:
        """The scores of the output layer and the baselines, under layer-independent names."""
        values, intervals = {}, {}
        for split, probe, baseline, score in self.scores.iter_headlines():
            name = f"{split}_{probe.replace('-', '_')}"
            # Named so that each score sorts directly before its baselines.
            suffix = f".{baseline}" if baseline else ""
            values[f"headline/{name}{suffix}"] = score.value
            if not baseline and score.interval and score.image_count:
                intervals[f"interval/{split}_images"] = float(score.image_count)
                for bound, value in zip(("low", "high"), score.interval, strict=True):
                    intervals[f"interval/{name}.{bound}"] = round(value, 2)
        return _filter_finite_numbers(values | intervals)

    @property
    def artifacts(self) -> dict[str, bytes]:
        """The files to upload. During a run only the preview, as the others are still changing."""
        return {
            name: self._read_file(name)
            for name, content in self._files.items()
            if name == PREVIEW or (self.status != "RUNNING" and len(content) <= MAX_ARTIFACT_BYTES)
        }
