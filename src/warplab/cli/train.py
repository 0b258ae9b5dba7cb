"""The command that runs the whole pipeline."""

from typing import Annotated

from typer import Argument, Typer

import warplab
from warplab.cli.options import (
    Classes,
    Force,
    Labels,
    Out,
    Overrides,
    Params,
    Recipe,
    load_cli_config,
)

app = Typer()


@app.command()
def train(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="Your images: a directory, an archive or a table.")
    ],
    out: Out,
    labels: Labels = None,
    classes: Classes = None,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Train and evaluate a classifier in one step, without a DVC project."""
    config = load_cli_config(recipe, params, overrides)
    result = warplab.train_classifier(
        source, labels, out, classes=classes, config=config, force=force
    )
    print(f"{result}\n\nThe report is {out / result.report.name}.")
