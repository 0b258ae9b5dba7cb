"""Write the HTML report of runs, with their champions from the model registry."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from warplab.api.run_context import PathLike
from warplab.core.config.loading import load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.runs import Run
from warplab.integrations.dvc.registration import get_registration_skip_reason, is_dvc_stage
from warplab.integrations.mlflow.defaults import use_mlflow_defaults
from warplab.integrations.mlflow.uri import get_tracking_uri
from warplab.reporting import report_file
from warplab.reporting.recommendations import RegistryStatus


def report(
    directories: PathLike | Sequence[PathLike], out: PathLike, *, force: bool = False
) -> list[Run]:
    """Write a self-contained HTML report of finished runs.

    Args:
        directories: One or more run directories, or directories to search recursively for runs.
            Unfinished runs are skipped with a warning.
        out: The file to write, ending in .html or .htm.
        force: Overwrite `out` even if it is not an earlier report.

    Returns:
        The runs in the report. Grid cells and tuning trials are represented by their parent run.

    Raises:
        WarplabError: If `out` has another suffix or may not be overwritten, a directory does not
            exist, or there is no finished run.
    """
    return write_report(directories, out, force=force).runs


def write_report(
    directories: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    force: bool = False,
    stage_config: Config | None = None,
) -> report_file.Report:
    """Write the report as `report` does, and return its runs and its summary as text.

    `stage_config` is the config of the calling DVC stage, by default that of params.yaml. A stage
    that must not register does not query the registry either.
    """
    if stage_config is None and is_dvc_stage():
        stage_config = load_config()
    paths = [directories] if isinstance(directories, str | Path) else directories
    return report_file.write_report(
        [Path(path) for path in paths],
        Path(out),
        force=force,
        get_registry_status=partial(_query_registry_status, stage_config=stage_config),
    )


@use_mlflow_defaults()
def _query_registry_status(runs: Sequence[Run], stage_config: Config | None) -> RegistryStatus:
    """Return the registry status of `runs`. A missing or unreachable registry is not an error."""
    if stage_config and (skip_reason := get_registration_skip_reason(stage_config)):
        return RegistryStatus(message=skip_reason, is_known=False, registration_enabled=False)
    if isinstance(tracking_uri := get_tracking_uri(), Path) and not tracking_uri.exists():
        return RegistryStatus()
    from warplab.integrations.mlflow.status import get_registry_status

    try:
        return get_registry_status(
            runs, {weights_hash for run in runs if (weights_hash := run.weights_hash)}
        )
    except WarplabError as error:
        message = f"The model registry could not be read, so no champion is shown. {error}"
        return RegistryStatus(message=message, is_known=False)
