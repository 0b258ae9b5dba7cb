"""The tune command."""

from typing import Annotated

from typer import Option, Typer

import warplab
from warplab.cli.experiments import print_summary
from warplab.cli.options import (
    Data,
    Force,
    Out,
    Overrides,
    Params,
    Recipe,
    Workers,
    load_cli_config,
)

app = Typer()


@app.command()
def tune(
    data: Data,
    out: Out,
    trials: Annotated[
        int | None, Option("--trials", min=1, help="Total number of trials. Default: tune.trials.")
    ] = None,
    workers: Workers = 1,
    study: Annotated[
        str | None,
        Option(
            "--study",
            metavar="NAME",
            help="The study's name. Machines that use the same name and --storage share it.",
        ),
    ] = None,
    storage: Annotated[
        str | None,
        Option(
            "--storage",
            metavar="URL",
            envvar="WARPLAB_STORAGE",
            help="A SQLite or PostgreSQL URL. Default: the project's optuna.db.",
        ),
    ] = None,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Tune hyperparameters, such as transform ranges and loss weights. Run it again to resume."""
    config = load_cli_config(recipe, params, overrides)
    run = warplab.tune(
        data, out, config, trials=trials, workers=workers, study=study, storage=storage, force=force
    )
    print_summary(run)
    print(f"\nThe selected settings are in {out / 'best.yaml'}.")
