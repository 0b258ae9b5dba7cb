"""The options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from warplab.core.config.schema import Config

Data = Annotated[
    Path, Option("--data", metavar="DATA", help="A dataset directory made by `prepare`.")
]
Out = Annotated[Path, Option("--out", metavar="DIR", help="The directory to write.")]
OutFile = Annotated[Path, Option("--out", metavar="FILE", help="The file to write.")]
Force = Annotated[
    bool, Option("--force", help="Write --out even if this command did not make what is there.")
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run directory, models:/ URI, timm/NAME or weights file.")
]
Labels = Annotated[
    list[str] | None,
    Option(
        metavar="FILE", help="A CSV file of further labels, or a directory of them. Repeatable."
    ),
]
Classes = Annotated[
    str | None,
    Option(
        "--classes",
        metavar="NAMES",
        help="The class names, such as cat,dog. With them, the images need no labels.",
    ),
]
Workers = Annotated[
    int, Option("--workers", min=1, help="Processes that share the cores and GPUs.")
]
Recipe = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME",
        help="own-images, cpu-10min, gpu, decoupling, paper or paper-quick. Overrides params.yaml.",
    ),
]
Params = Annotated[
    Path | None, Option("--params", metavar="FILE", help="A YAML file. Overrides the recipe.")
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override one setting. Repeatable."),
]


def load_cli_config(
    recipe: str | None, params: Path | None, overrides: list[str] | None
) -> "Config":
    """Load the config. Call this before the API, so that errors appear before torch is imported."""
    from warplab.core.config.loading import load_config

    return load_config(overrides or (), recipe, params)
