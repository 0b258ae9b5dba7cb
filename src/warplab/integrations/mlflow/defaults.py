"""warplab's defaults for MLflow's settings. Does not import MLflow."""

import logging
import os
from collections.abc import Iterator

from warplab.core.shared_context import shared_contextmanager

DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # disables another request to the internet
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # MLflow's default blocks for 4 minutes
    "MLFLOW_UV_AUTO_DETECT": "false",  # a model needs no project files
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@shared_contextmanager
def use_mlflow_defaults() -> Iterator[None]:
    """Apply DEFAULT_ENVIRONMENT within the block. Variables that are already set take precedence.

    Import MLflow inside the block where possible, since it reads some variables at import.
    """
    missing = {name: value for name, value in DEFAULT_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(missing)
    mlflow_logger = logging.getLogger("mlflow")
    previous_level = mlflow_logger.level
    mlflow_logger.setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper() or logging.INFO)
    try:
        yield
    finally:
        mlflow_logger.setLevel(previous_level)
        for name in missing:
            del os.environ[name]
