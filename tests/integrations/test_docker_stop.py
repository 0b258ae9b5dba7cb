"""The image's entry point around real DVC and a real training, without a container."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import build_command

from warplab.core.runs import find_runs
from warplab.integrations import docker as containers

pytestmark = pytest.mark.slow

DOCKERFILE = (Path(__file__).parents[2] / "docker/Dockerfile").read_text()


@pytest.fixture
def tini(shapes):
    """Yield a handle to the container's init process once its DVC stage is training."""
    if not shutil.which("tini"):
        pytest.skip("tini is not installed")
    settings = {"pretrain__method": "regression", "pretrain__epochs": 100_000}
    stage = shlex.join(build_command("pretrain", "--data", shapes.folder, "--out=out", **settings))
    Path("dvc.yaml").write_text(json.dumps({"stages": {"train": {"cmd": stage, "outs": ["out"]}}}))
    dvc = [sys.executable, "-m", "dvc"]
    subprocess.run([*dvc, "init", "--quiet", "--no-scm"], check=True)
    entrypoint = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1])
    variables = os.environ | {"SHELL": "/bin/sh", "TINI_SUBREAPER": "1"}  # as in the image
    with subprocess.Popen(
        [*entrypoint, *dvc, "repro"], env=variables, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("images/s" in line for line in process.stderr)
        process_group_id = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())

        def wait_for_exit():
            """Wait for init, then kill the remaining processes, as the kernel would."""
            try:
                return {"StatusCode": process.wait(60)}
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process_group_id, signal.SIGKILL)

        assert not list_checkpoints()
        yield SimpleNamespace(kill=process.send_signal, wait=wait_for_exit)
        wait_for_exit()


def list_checkpoints():
    return list(Path().rglob("checkpoint.pt"))


def assert_graceful_shutdown():
    assert list_checkpoints()
    assert [run.record.status for run, _ in find_runs(Path("out"))] == ["interrupted"]
    assert not any(json.loads(Path(".dvc/tmp/rwlock").read_text()).values())


def test_docker_stop_signal_shuts_down_training_gracefully(tini):
    match = re.search(r"(?m)^STOPSIGNAL (\w+)", DOCKERFILE)
    tini.kill(signal.Signals[match[1] if match else "SIGTERM"])
    tini.wait()
    assert_graceful_shutdown()


def test_signals_to_warplab_docker_run_shut_down_training_gracefully(tini):
    def stream_output():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGHUP)  # systemd sends both
        yield b"", None

    container = SimpleNamespace(
        attach=lambda **_: stream_output(), start=lambda: None, **vars(tini)
    )
    assert containers.run_container(container) != 0
    assert_graceful_shutdown()
