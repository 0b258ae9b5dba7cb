"""Commands that register, download and use models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import warplab
from warplab.cli.options import (
    Data,
    Force,
    Model,
    Out,
    OutFile,
    Overrides,
    Params,
    Recipe,
    load_cli_config,
)

app = Typer()

Images = Annotated[
    Path, Argument(metavar="IMAGES", help="An image, or a directory, archive or table of them.")
]


@app.command()
def register(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="Run directories, or any other MODEL.")
    ],
    data: Data,
    name: Annotated[
        str | None, Option(help="Default: warplab-DATASET, or warplab-DATASET-classifier.")
    ] = None,
    promote: Annotated[
        bool, Option("--promote", help="Make the best RUN champion, until the next --promote.")
    ] = False,
    accept_labels: Annotated[
        bool,
        Option("--accept-labels", help="Promote even if new labels contradict the champion's."),
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the results as JSON.")
    ] = None,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Register models. Promote the best if it beats the champion on validation data."""
    config = load_cli_config(recipe, params, overrides)
    if out and params and out.resolve() == params.resolve():
        raise warplab.WarplabError(f"{out} is among this command's inputs; choose another --out.")
    from warplab.integrations.dvc.registration import get_registration_skip_reason, is_dvc_stage
    from warplab.integrations.mlflow.result import (
        format_registrations,
        open_registration_file,
        serialize_registrations,
    )

    if is_dvc_stage() and (skip_reason := get_registration_skip_reason(config)):
        if out:
            open_registration_file(out, force).write(serialize_registrations([]))
        print(skip_reason)
        return
    results = warplab.register(
        runs,
        data,
        name=name,
        promote=promote,
        out=out,
        config=config,
        force=force,
        accept_labels=accept_labels,
    )
    print(format_registrations(results, data))


@app.command()
def sync(
    directories: Annotated[
        list[Path] | None, Argument(metavar="[DIR]...", help="Default: the whole project.")
    ] = None,
) -> None:
    """Upload new and changed runs to MLflow."""
    run_count = warplab.sync(directories or ())
    noun = "run" if run_count == 1 else "runs"
    print(f"Uploaded {run_count} {noun}. MLflow is up to date.")


@app.command()
def pull(
    model: Annotated[str, Argument(metavar="URI", help="Such as models:/NAME@champion.")],
    out: Out,
    force: Force = False,
) -> None:
    """Download a registered model as a run directory."""
    print(warplab.pull(model, out, force=force).folder)


@app.command()
def sanitize() -> None:
    """Remove training images and provenance from the versions that are already registered."""
    for uri, names in warplab.sanitize().items():
        print(f"{uri}: removed {', '.join(names)}")
    print(
        "No registered version contains training data. Deploy again to replace downloaded copies."
    )


@app.command()
def embed(
    model: Model,
    images: Images,
    out: OutFile,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Write each image's embedding to a .parquet or .npy file."""
    config = load_cli_config(recipe, params, overrides)
    print(warplab.embed(model, images, out, config, force=force))


@app.command()
def predict(
    model: Model,
    images: Images,
    out: OutFile,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Classify images into a .csv file, with a model made by `transfer`."""
    config = load_cli_config(recipe, params, overrides)
    print(warplab.predict(model, images, out, config, force=force))


@app.command()
def export(
    model: Model,
    out: OutFile,
    format: Annotated[
        str | None, Option(metavar="onnx|pt2|safetensors", help="Default: the suffix of --out.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a model as a file that needs no warplab."""
    print(warplab.export(model, out, format=format, force=force))
