"""Context managers that the public functions share: model resolution and MLflow tracking."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from warplab.core.config.loading import load_config
from warplab.core.config.schema import Config
from warplab.core.redaction import redact_logs
from warplab.integrations.mlflow.defaults import use_mlflow_defaults
from warplab.models.resolver import ModelResolver

PathLike = str | Path


@contextmanager
def open_resolver() -> Iterator[ModelResolver]:
    """Yield a resolver that supports `models:/` URIs. Its downloads are deleted on exit.

    Logs are redacted within the block, since the libraries that download models log their URLs.
    """
    with redact_logs(), TemporaryDirectory(prefix="warplab-") as temporary_directory:
        yield ModelResolver(partial(_download_model, temporary_directory))


@contextmanager
def open_run_context(
    config: Config | None, out: PathLike
) -> Iterator[tuple[Config, ModelResolver]]:
    """Yield the config and a resolver. With `config.tracking`, rank 0 syncs `out` to MLflow."""
    config = config or load_config()
    with ExitStack() as stack:
        resolver = stack.enter_context(open_resolver())
        if config.tracking and os.environ.get("RANK", "0") == "0":
            from warplab.integrations.mlflow.background_sync import sync_in_background

            stack.enter_context(sync_in_background(Path(out)))
        yield config, resolver


@use_mlflow_defaults()
def _download_model(temporary_directory: str, uri: str) -> Path:
    from warplab.integrations.mlflow.registry import download_version

    model_directory = Path(mkdtemp(dir=temporary_directory))
    download_version(uri, model_directory)
    return model_directory
