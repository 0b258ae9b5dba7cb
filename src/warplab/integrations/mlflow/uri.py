"""Resolve the MLflow tracking URI without importing MLflow."""

import os
from pathlib import Path

from warplab.core.project import TRACKING_DATABASE, find_project_root


def get_tracking_uri() -> Path | str:
    """Return the path of the SQLite database, or the URI of any other kind of store."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return find_project_root() / TRACKING_DATABASE
    is_sqlite_path = uri.startswith("sqlite:///") and "?" not in uri
    return Path(uri.removeprefix("sqlite:///")).resolve() if is_sqlite_path else uri
