"""The report command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from warplab.cli.options import Force, OutFile

app = Typer()


@app.command()
def report(
    directories: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="Run directories, or directories to search for runs."),
    ],
    out: OutFile,
    force: Force = False,
) -> None:
    """Write a self-contained HTML report, and print its summary and tables."""
    from warplab.api.reports import write_report

    print(write_report(directories, out, force=force).summary)
    print(f"\nWrote the report to {out}.")
