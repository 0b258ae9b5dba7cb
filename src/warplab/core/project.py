"""Locate the project root and the cache directory."""

import os
from pathlib import Path

TRACKING_DATABASE = "mlflow.db"


def find_project_root() -> Path:
    """Return the root of the enclosing project, or the working directory if there is none."""
    if root := os.environ.get("DVC_ROOT"):  # the real root, even in a queued experiment's copy
        return Path(root).resolve()
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        # A parent also needs params.yaml, because MLflow creates a database wherever it starts.
        has_tracking = (directory / TRACKING_DATABASE).exists() and (
            directory == working_directory or (directory / "params.yaml").exists()
        )
        if has_tracking or (directory / ".dvc").is_dir():
            return directory
    return working_directory


def get_cache_directory() -> Path:
    """Return the cache directory for downloads and recomputable data, shared by all projects."""
    return Path(os.environ.get("WARPLAB_CACHE") or "~/.cache/warplab").expanduser()
