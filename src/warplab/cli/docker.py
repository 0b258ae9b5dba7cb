"""`warplab docker build` and `warplab docker run`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Build warplab's image, and run commands in it.", no_args_is_help=True)


@app.command()
def build(
    tag: Annotated[
        str | None, typer.Option(help="The image name. Default: warplab:latest.")
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Omit CUDA, for a much smaller image.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(help="A Debian or Ubuntu image with Python 3.14 or newer.")
    ] = None,
    torch_index: Annotated[
        str | None, typer.Option(metavar="URL", help="Install PyTorch from this index, not PyPI.")
    ] = None,
) -> None:
    """Build a Docker image of the installed warplab, and print its ID."""
    from warplab.api import docker

    print(docker.build(tag or docker.IMAGE, cpu=cpu, base=base, torch_index=torch_index))


# Options after the first word of `command` are passed to it, with or without `--`.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(help="For example: -- dvc repro")],
    image: Annotated[
        str | None, typer.Option(help="An image name or ID. Default: warplab:latest.")
    ] = None,
    gpus: Annotated[str, typer.Option(help="auto, all, none, or device IDs such as 0,1.")] = "auto",
    mount: Annotated[
        list[Path] | None, typer.Option(help="A path outside the project to mount read-only.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="An environment variable to pass."),
    ] = None,
    network: Annotated[str, typer.Option(help="host, bridge, none, or a network's name.")] = "host",
) -> None:
    """Run a command in a container, on this project and as the current user."""
    from warplab.api import docker

    exit_code = docker.run(
        command,
        image=image or docker.IMAGE,
        gpus=gpus,
        mounts=mount or (),
        env=env or (),
        network=network,
    )
    raise typer.Exit(exit_code)
