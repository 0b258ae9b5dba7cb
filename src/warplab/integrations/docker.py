"""Build an image and run a command in it, through the docker SDK."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from docker.client import DockerClient
from docker.errors import APIError, DockerException, ImageNotFound
from docker.models.containers import Container
from docker.types import DeviceRequest, Mount
from docker.utils import match_tag

from warplab.core.errors import WarplabError

logger = logging.getLogger(__name__)


SHARED_MEMORY_SIZE = "2g"  # NCCL needs more than the default 64 MB; allocated only when used


@dataclass(frozen=True)
class ContainerJob:
    """A command with its mounts and environment. Paths are absolute and equal to the host's."""

    image: str
    command: Sequence[str]
    project: Path
    directory: Path
    read_only: Sequence[Path] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    gpus: str = "none"  # or "all", or ids such as "0,1"
    network: str = "host"


@contextmanager
def connect_engine() -> Iterator[DockerClient]:
    """Yield a client for the engine that the `docker` CLI would use."""
    # Never show the SDK's messages: they contain URLs, which can include a password.
    try:
        client = DockerClient.from_env()
    except DockerException as error:
        if "Permission denied" in str(error):
            raise WarplabError(
                "Permission denied on the Docker socket; join the docker group, or set "
                "DOCKER_HOST to a rootless engine."
            ) from None
        raise WarplabError(
            "Cannot reach a Docker engine; start Docker, or set DOCKER_HOST to a running engine."
        ) from None
    with closing(client):
        try:
            yield client
        except APIError as error:
            raise WarplabError(
                _describe_api_error(_collapse_whitespace(error.explanation))
            ) from None


def build_image(
    client: DockerClient, context: Path, tag: str, build_args: Mapping[str, str]
) -> str:
    """Build `context`/docker/Dockerfile, print the build log, and return the image ID."""
    if not match_tag(tag):
        raise WarplabError(f"{tag!r} is not a valid image name; use lower case, as in warplab:cpu.")
    for event in client.api.build(
        path=str(context),
        dockerfile="docker/Dockerfile",
        tag=tag,
        buildargs=dict(build_args),
        rm=True,
        forcerm=True,
        decode=True,
    ):
        if "error" in event:
            raise WarplabError(
                f"The build failed; see its log above. {_collapse_whitespace(event['error'])}"
            )
        if text := event.get("stream", "").rstrip():
            logger.info(text)
    return str(client.images.get(tag).id)


@contextmanager
def create_container(client: DockerClient, job: ContainerJob) -> Iterator[Container]:
    """Yield a container that is ready to start, and remove it on exit."""
    try:
        image = client.images.get(job.image)
    except ImageNotFound:
        # Never pull: anyone could own this name in a public registry.
        raise WarplabError(
            f"There is no image {job.image}; run `warplab docker build --tag {job.image}`."
        ) from None
    # A rootless engine maps the container's root to the user, and other UIDs to subordinate UIDs.
    rootless = "name=rootless" in (client.info().get("SecurityOptions") or ())
    container = client.containers.create(
        image.id,  # not the tag: a rebuild could move it away from the ID in the lineage
        list(job.command),
        user="0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
        group_add=[] if rootless else [str(group) for group in os.getgroups()],
        working_dir=str(job.directory),
        mounts=[
            Mount(str(path), str(path), type="bind", read_only=path != job.project)
            for path in dict.fromkeys([job.project, *job.read_only])
        ],
        environment={**job.environment, "WARPLAB_IMAGE_ID": image.id},
        device_requests=build_gpu_requests(job.gpus),
        network_mode=job.network,
        shm_size=SHARED_MEMORY_SIZE,
        labels={"warplab.project": str(job.project)},
    )
    try:
        yield container
    finally:
        container.remove(force=True)


def run_container(container: Container) -> int:
    """Start `container`, stream its output, forward signals to it, and return its exit code."""
    output = container.attach(stream=True, demux=True)  # before start(), so no output is lost
    container.start()
    with _forward_signals(container) as forward_signal:
        for chunks in output:
            for chunk, stream in zip(chunks, (sys.stdout, sys.stderr), strict=True):
                try:
                    stream.buffer.write(chunk or b"")
                    stream.buffer.flush()
                except OSError:  # the terminal or the pipe has closed
                    forward_signal(signal.SIGHUP, None)
        return int(container.wait()["StatusCode"])


def build_gpu_requests(gpus: str) -> list[DeviceRequest]:
    if gpus == "none":
        return []
    if gpus == "all":
        return [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    device_ids = gpus.split(",")
    if not all(
        device_id.isdigit() or device_id.startswith(("GPU-", "MIG-")) for device_id in device_ids
    ):
        raise WarplabError(f"--gpus takes auto, all, none or IDs such as 0,1, not {gpus!r}.")
    return [DeviceRequest(device_ids=device_ids, capabilities=[["gpu"]])]


@contextmanager
def _forward_signals(container: Container) -> Iterator[Callable[[int, object], None]]:
    """Forward SIGINT, SIGTERM and SIGHUP to `container` as SIGINT, and yield the handler.

    SIGINT is the only signal on which DVC waits for its stage to exit.
    """
    is_stopping = False

    def forward_signal(signum: int, _frame: object) -> None:
        nonlocal is_stopping
        # A second SIGINT aborts the checkpoint write, so send one only for a second Ctrl-C.
        if signum == signal.SIGINT or not is_stopping:
            is_stopping = True
            with suppress(APIError):  # the container has just exited
                container.kill(int(signal.SIGINT))

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signum: signal.signal(signum, forward_signal)
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if in_main_thread and signal.getsignal(signum) != signal.SIG_IGN  # e.g. nohup
    }
    try:
        yield forward_signal
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)


def _describe_api_error(explanation: str) -> str:
    if "gpu" in explanation.lower() and "driver" in explanation.lower():
        return (
            "The Docker engine cannot reach a GPU; install the NVIDIA Container Toolkit, or pass "
            "--gpus none."
        )
    return f"The Docker engine refused the request: {explanation}"


def _collapse_whitespace(text: object) -> str:
    return " ".join(str(text).split())
