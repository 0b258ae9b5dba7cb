"""The files of a registered version: the served model, and the run records stored beside it.

A deployment downloads the model's URI and nothing else. The run records, which include the
training provenance, are in a sibling directory. Files that contain training images are in neither.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Self

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from warplab.core.manifest import Manifest
from warplab.core.runs import WEIGHTS

RUN_PATH = "artifacts/run"  # within the served model
RECORDS_SUFFIX = "-records"
RECORD_FILES = (
    *("run.json", "metrics.json", "details.json", "history.json"),
    *("learnt.npz", "pu_weights.npy"),
)


@dataclass(frozen=True)
class VersionFiles:
    """The two artifact directories of one version."""

    model: ArtifactRepository
    records: ArtifactRepository

    @classmethod
    def open(cls, model_uri: str, tracking_uri: str) -> Self:
        records_uri = model_uri.rstrip("/") + RECORDS_SUFFIX
        return cls(
            model=get_artifact_repository(model_uri, tracking_uri),
            records=get_artifact_repository(records_uri, tracking_uri),
        )

    def upload_records(self, run_directory: Path) -> None:
        """Upload the RECORD_FILES that are listed in the manifest of `run_directory`."""
        manifest = Manifest.read(run_directory)
        assert manifest is not None
        for name in RECORD_FILES:
            if manifest.files.get(name):  # a DVC stage's placeholder is empty
                self.records.log_artifact(str(run_directory / name))

    def list_run_files(self) -> list[str]:
        """Return the names of the run's files that are inside the served model."""
        return [PurePosixPath(file.path).name for file in self.model.list_artifacts(RUN_PATH)]

    def download_run(self, run_directory: Path) -> None:
        """Copy the weights and the records into the empty `run_directory`, with a manifest."""
        with TemporaryDirectory() as temporary_directory:
            downloads = Path(self.model.download_artifacts(RUN_PATH, temporary_directory))
            for record in self.records.list_artifacts(""):
                self.records.download_artifacts(record.path, str(downloads))
            for file in downloads.iterdir():
                shutil.move(file, run_directory / file.name, shutil.copyfile)
        Manifest.from_directory(run_directory, "pull").write(run_directory)

    def sanitize(self) -> list[str]:
        """Leave only the weights of the run in the served model, and return the removed names.

        The records are stored beside the model first, so an interruption loses none of them.
        """
        removed_names = [name for name in self.list_run_files() if name != WEIGHTS]
        if removed_names:
            with TemporaryDirectory() as temporary_directory:
                self.download_run(Path(temporary_directory))
                self.upload_records(Path(temporary_directory))
        for name in removed_names:
            self.model.delete_artifacts(f"{RUN_PATH}/{name}")
        return removed_names
