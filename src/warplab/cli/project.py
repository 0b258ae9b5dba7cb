"""Commands that create a project and run its DVC stages."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

import warplab
from warplab.cli.options import Classes, load_cli_config

app = Typer()

Stage = Literal[
    "source",
    "prepare",
    "pretrain",
    "evaluate",
    "choose",
    "transfer",
    "register",
    "report",
    "version",
]


@app.command()
def init(
    directory: Annotated[
        Path, Argument(metavar="[DIR]", help="Created if it is missing.")
    ] = Path(),
    source: Annotated[
        str | None,
        Option(
            "--source", metavar="IMAGES", help="Your images: a directory, an archive or a table."
        ),
    ] = None,
    classes: Classes = None,
    recipe: Annotated[
        str | None, Option("--recipe", metavar="NAME", help="A recipe to write into params.yaml.")
    ] = None,
    upgrade: Annotated[
        bool, Option("--upgrade", help="Replace the pipelines with this release's.")
    ] = False,
) -> None:
    """Create a git and DVC project with warplab's pipelines. Existing files are kept."""
    project = warplab.init(
        directory, recipe=recipe, upgrade=upgrade, source=source, classes=classes
    )
    print(f"The project is ready in {project}.")
    if source is not None:
        print("Next, run `dvc repro` in that directory.")
    elif not upgrade:
        print("Next, set data.source in its params.yaml to your images, and run `dvc repro`.")


@app.command(hidden=True)
def stage(
    name: Stage, method: str | None = None, result: str | None = None, layout: int | None = None
) -> None:
    """Run a stage of a pipeline that is not a command of its own."""
    config = load_cli_config(None, None, None)
    from warplab.api import stages

    options = {"method": method, "result": result, "layout": layout}
    arguments = {key: value for key, value in options.items() if value is not None}
    if text := getattr(stages, name)(config, **arguments):
        print(text)
