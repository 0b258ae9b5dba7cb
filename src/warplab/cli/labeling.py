"""Commands for active learning, label audits and similarity search."""

from itertools import groupby
from operator import itemgetter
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
from warplab.core.project import find_project_root

app = Typer()


@app.command()
def suggest(
    model: Model,
    data: Data,
    out: OutFile,
    count: Annotated[int, Option(metavar="N", help="Number of images to suggest.")] = 50,
    random: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="Fraction to sample at random, for evaluation. Default: enough that 70% of all "
            "labels are evaluated, or 0 if DATA has a val or test split.",
        ),
    ] = None,
    among: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="Unlabelled images to select from. Default: 4,000 to 10,000."
        ),
    ] = None,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Select images to label next (active learning); write a .csv file and an HTML gallery."""
    config = load_cli_config(recipe, params, overrides)
    print(
        warplab.suggest(
            model, data, count, out, random=random, among=among, config=config, force=force
        )
    )
    label_paths = [Path(table).expanduser().resolve() for table in config.data.label_tables]
    is_pipeline_input = any(out.resolve().is_relative_to(path) for path in label_paths)
    if is_pipeline_input and (find_project_root() / "dvc.yaml").exists():
        print("Fill in the label column, then run `dvc repro`.")
    else:
        print(
            "Fill in the label column, then pass the table to `train` or `prepare` with --labels, "
            "or add it to data.labels."
        )


@app.command()
def audit(
    model: Model,
    data: Data,
    out: Out,
    force: Force = False,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Find duplicate images and likely label errors."""
    config = load_cli_config(recipe, params, overrides)
    print(warplab.audit(model, data, out, config=config, force=force))


@app.command()
def similar(
    model: Model,
    images: Annotated[
        list[str],
        Argument(metavar="IMAGE...", help="Image files, or image paths as stored in DATA."),
    ],
    data: Data,
    count: Annotated[int, Option(metavar="N", help="Number of neighbours per image.")] = 10,
    recipe: Recipe = None,
    params: Params = None,
    overrides: Overrides = None,
) -> None:
    """Print each image's nearest neighbours in a dataset."""
    config = load_cli_config(recipe, params, overrides)
    neighbors = warplab.similar(model, images, data, count=count, config=config)
    for image, image_neighbors in groupby(neighbors, itemgetter(0)):
        print(image)
        for _, path, label, similarity in image_neighbors:
            print(f"  {similarity:6.3f}  {path}  {label}".rstrip())
