"""Commands for data preparation, training and evaluation."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import warplab
from warplab.cli.options import (
    Data,
    Force,
    Labels,
    Model,
    Out,
    OutFile,
    Overrides,
    Params,
    Recipe,
    Workers,
    load_cli_config,
)

if TYPE_CHECKING:
    from warplab.core.runs import Run

app = Typer()


def print_summary(run: "Run") -> None:
    if run.record.status == "finished":  # under torchrun, only rank 0 has a result
        from warplab.reporting.text_report import format_summary

        print(format_summary([run]))


@app.command()
def prepare(
    out: Out,
    source: Annotated[
        str | None,
        Argument(help="A dataset name, directory, archive or table. Default: data.source."),
    ] = None,
    labels: Labels = None,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Decode a source of images once, into arrays and splits."""
    config = load_cli_config(recipe, params, overrides)
    warplab.prepare(source, out, config, force=force, labels=labels)


@app.command()
def preview(
    data: Data,
    out: OutFile,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Draw the network's augmented inputs, with their targets."""
    config = load_cli_config(recipe, params, overrides)
    print(warplab.preview(data, out, config, force=force))


@app.command()
def pretrain(
    data: Data,
    out: Out,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Pretrain an encoder without labels. Run it again to resume an interrupted run."""
    config = load_cli_config(recipe, params, overrides)
    print_summary(warplab.pretrain(data, out, config, force=force))


@app.command()
def evaluate(
    model: Model,
    data: Data,
    out: Out,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Evaluate each layer with kNN and probes, against baselines."""
    config = load_cli_config(recipe, params, overrides)
    print_summary(warplab.evaluate(model, data, out, config, force=force))


@app.command()
def transfer(
    model: Model,
    data: Data,
    out: Out,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Train a classifier on a frozen or fine-tuned encoder, and compare it with baselines."""
    config = load_cli_config(recipe, params, overrides)
    print_summary(warplab.transfer(model, data, out, config, force=force))


@app.command()
def ablate(
    data: Data,
    out: Out,
    workers: Workers = 1,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Compare variants of the settings over several seeds."""
    config = load_cli_config(recipe, params, overrides)
    print_summary(warplab.ablate(data, out, config, workers=workers, force=force))


@app.command()
def reproduce(
    data: Data,
    out: Out,
    tables: Annotated[
        list[str] | None,
        Option("--table", help="III to VII, or decoupling. Repeatable. Default: III to VII."),
    ] = None,
    extra_tables: Annotated[list[str] | None, Argument(hidden=True)] = None,  # as in --table III IV
    workers: Workers = 1,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Reproduce the papers' tables. --recipe is paper, paper-quick (for a CPU) or decoupling."""
    config = load_cli_config(recipe, params, overrides)
    table_names = [*(tables or ()), *(extra_tables or ())]
    print_summary(
        warplab.reproduce(data, out, config, tables=table_names, workers=workers, force=force)
    )
