"""Find the finished runs in directories, and write their HTML report."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from warplab.core.errors import WarplabError
from warplab.core.output_file import OutputFile
from warplab.core.runs import Run, find_runs
from warplab.reporting.html_report import render_report
from warplab.reporting.recommendations import RegistryStatus
from warplab.reporting.text_report import format_brief_summary, format_summary

logger = logging.getLogger(__name__)


class Report(NamedTuple):
    runs: list[Run]
    summary: str  # the recommendations and the result tables, as plain text
    brief_summary: str  # the main result and the next commands


def write_report(
    directories: Sequence[Path],
    out: Path,
    *,
    force: bool = False,
    get_registry_status: Callable[[Sequence[Run]], RegistryStatus] | None = None,
) -> Report:
    """Write the HTML report of the finished runs at or under `directories` to `out`.

    Args:
        directories: Run directories, or directories to search recursively for runs.
        out: The file to write, ending in .html or .htm.
        force: Overwrite `out` even if it is not an earlier report.
        get_registry_status: Returns the champions of the given runs. If it is None, the report
            does not mention the state of the model registry.

    Raises:
        WarplabError: If `out` has another suffix or may not be overwritten, a directory does not
            exist, or there is no finished run.
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise WarplabError(f"The report is an HTML file, so {out} must end in .html.")
    output_file = OutputFile(out, "report", force)
    output_file.check()
    runs_by_id = {
        run.record.id: run for directory in directories for run in _find_finished_runs(directory)
    }
    if not runs_by_id:
        raise WarplabError(
            f"There is no finished run in {', '.join(map(str, directories))}; pass the --out "
            "directory of a command such as `pretrain` or `evaluate`."
        )
    runs = list(runs_by_id.values())
    registry_status = get_registry_status(runs) if get_registry_status else None
    output_file.write(render_report(runs, registry_status))
    return Report(
        runs, format_summary(runs, registry_status), format_brief_summary(runs, registry_status)
    )


def _find_finished_runs(directory: Path) -> Iterator[Run]:
    if not directory.is_dir():
        raise WarplabError(
            f"There is no directory {directory}; pass a run directory, or one that contains runs."
        )
    for run, parent in find_runs(directory):
        if parent:  # a grid cell or a tuning trial, which the parent run's tables include
            continue
        if run.is_published:
            yield run
        else:
            logger.warning(f"The report omits {run.record.name}, which has not finished.")
