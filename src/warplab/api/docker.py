"""Build a Docker image of the installed warplab, and run commands in it on the project."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from warplab.core.environment import PACKAGE
from warplab.core.errors import WarplabError
from warplab.core.project import find_project_root
from warplab.core.redaction import extract_login
from warplab.integrations import docker as containers

IMAGE = "warplab:latest"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# Other environment variables, such as cloud credentials, are passed only if listed in `env`.
INHERITED_ENV_PREFIXES = ("MLFLOW_", "WARPLAB_")
# The host and the image open the same databases, whose schemas depend on these packages' versions.
PINNED_PACKAGES = ("mlflow", "optuna")
# The directory with pyproject.toml and docker/Dockerfile: in a wheel, or else the checkout.
BUILD_ROOT = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parents[1]


def build(
    tag: str = IMAGE, *, cpu: bool = False, base: str | None = None, torch_index: str | None = None
) -> str:
    """Build a Docker image of the installed warplab, with the host's MLflow and Optuna versions.

    Args:
        tag: The name of the image.
        cpu: Install PyTorch's CPU build, without the CUDA libraries.
        base: A Debian or Ubuntu base image with Python 3.14 or newer. Defaults to the Dockerfile's.
        torch_index: The URL of the package index to install PyTorch from. Defaults to PyPI.

    Returns:
        The ID of the image.

    Raises:
        WarplabError: If both `cpu` and `torch_index` are given, `torch_index` contains credentials
            or a query string, `tag` is invalid, the Docker engine is unreachable, or the build
            fails.
    """
    if cpu and torch_index:
        raise WarplabError("--cpu and --torch-index both select the PyTorch build; give only one.")
    if torch_index and (extract_login(torch_index) or "?" in torch_index):
        raise WarplabError(
            "The image history would store the credentials in --torch-index; use an index that "
            "needs none, or a --base image that is configured for yours."
        )
    pins = " ".join(f"{name}=={version(name)}" for name in PINNED_PACKAGES)
    arguments = {"BASE": base, "TORCH_INDEX": CPU_INDEX if cpu else torch_index, "PINS": pins}
    build_arguments = {name: value for name, value in arguments.items() if value}
    with containers.connect_engine() as client, open_source_tree() as context:
        return containers.build_image(client, context, tag, build_arguments)


def run(
    command: Sequence[str],
    *,
    image: str = IMAGE,
    gpus: str = "auto",
    mounts: Sequence[Path | str] = (),
    env: Sequence[str] = (),
    network: str = "host",
) -> int:
    """Run a command in a container, with the project mounted at its host path.

    Args:
        command: The program and its arguments, such as `["dvc", "repro"]`. It runs in the current
            directory.
        image: The name or ID of a local image. It is never pulled.
        gpus: "all", "none", device IDs such as "0,1", or "auto", which is "all" if `nvidia-smi` is
            on the PATH and otherwise "none".
        mounts: Additional host paths to mount read-only.
        env: Environment variables to pass, as `NAME` or `NAME=value`. `MLFLOW_*` and `WARPLAB_*`
            are always passed.
        network: "host", "bridge", "none" or the name of a Docker network.

    Returns:
        The exit code of the command.

    Raises:
        WarplabError: If `command` is empty or a string, `gpus` or an entry of `env` is invalid,
            `image` or a path in `mounts` does not exist, the project is the filesystem root, or the
            Docker engine is unreachable.
    """
    job = build_container_job(command, image, gpus, mounts, env, network)
    with (
        containers.connect_engine() as client,
        containers.create_container(client, job) as container,
    ):
        return containers.run_container(container)


def build_container_job(
    command: Sequence[str],
    image: str,
    gpus: str,
    mounts: Sequence[Path | str],
    env: Sequence[str],
    network: str,
) -> containers.ContainerJob:
    """Validate the arguments of `run`, and return the specification of its container."""
    if isinstance(command, str) or not command:
        raise WarplabError(
            "Give the command as a list of arguments, as in `warplab docker run -- dvc repro`."
        )
    working_directory, project_root = Path.cwd(), find_project_root()
    if project_root == project_root.parent:
        raise WarplabError(
            "The filesystem root cannot be mounted; run this in a project directory."
        )
    for path in mounts:
        if not Path(path).exists():
            raise WarplabError(f"{path} does not exist; give --mount an existing path.")
    if gpus == "auto":
        gpus = "all" if shutil.which("nvidia-smi") else "none"
    # Symlinks are not resolved, so that each mount has the path that `command` refers to.
    read_only_mounts = [Path(os.path.normpath(working_directory / path)) for path in mounts]
    environment = _build_environment(project_root, env)
    return containers.ContainerJob(
        image,
        command,
        project_root,
        working_directory,
        read_only_mounts,
        environment,
        gpus,
        network,
    )


@contextmanager
def open_source_tree() -> Iterator[Path]:
    """Yield the build context: the checkout, or a temporary one rebuilt from the wheel's files."""
    if not BUILD_ROOT.is_relative_to(PACKAGE):
        yield BUILD_ROOT
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "warplab")
        shutil.copytree(BUILD_ROOT, root)
        shutil.copytree(
            PACKAGE, root / "src/warplab", ignore=shutil.ignore_patterns(BUILD_ROOT.name)
        )
        yield root


def _build_environment(project_root: Path, env: Sequence[str]) -> dict[str, str]:
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(INHERITED_ENV_PREFIXES)
    }
    # Only the project directory persists after the container exits, so the caches go there.
    cache_directory = project_root / ".warplab_cache"
    variables |= {
        "WARPLAB_CACHE": str(cache_directory),
        "HF_HUB_CACHE": str(cache_directory / "hub"),
    }
    for entry in env:
        name, separator, value = entry.partition("=")
        if not name or (not separator and name not in os.environ):
            # The message omits `entry`, which may be a secret passed instead of its name.
            raise WarplabError("--env takes NAME=value, or the NAME of a variable that is set.")
        variables[name] = value if separator else os.environ[name]
    return variables
