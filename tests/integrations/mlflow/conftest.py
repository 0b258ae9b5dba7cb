"""Projects with a real MLflow database, real servers on loopback, and models to put in them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import requests
import torch

import warplab
from warplab.core.execution import JobRequest, run_cached_job
from warplab.integrations.mlflow.store import open_store
from warplab.models.encoder import Encoder
from warplab.models.training_provenance import TrainingProvenance


def poll_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.1)
    return result


@pytest.fixture(scope="session")
def wait_until():
    """Return a function that polls a condition until it is truthy, and returns its value."""
    return poll_until


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DVC_ROOT", str(root))
        with open_store():
            return root / "mlflow.db"


@pytest.fixture
def project(tmp_path, empty_database, monkeypatch):
    """The working directory, with a name that needs quoting in a URI."""
    root = tmp_path / "my 100% café"
    (root / ".dvc").mkdir(parents=True)
    shutil.copy(empty_database, root)
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def store(project):
    with open_store() as store:
        return store


@pytest.fixture(scope="session")
def get_runs():
    """Return a function that gets a client's runs, keyed by the ID in their run.json."""

    def get_runs_by_id(client):
        runs = client.search_runs([e.experiment_id for e in client.search_experiments()])
        by_id = {run.data.tags["warplab.id"]: run for run in runs}
        assert len(by_id) == len(runs), "a run was mirrored twice"
        return by_id

    return get_runs_by_id


@pytest.fixture(scope="session")
def models(pretrained, shapes, tmp_path_factory):
    """Run directories with the scores worst < middle < best, and a collapsed and a diverged one."""
    from warplab.evaluation.layer_probing import compute_validation_accuracies

    root = tmp_path_factory.mktemp("models")

    def save_run(name, encoder):
        request = JobRequest("pretrain", name, pretrained.record.config, {"data": shapes.lineage})
        parts = (encoder, TrainingProvenance())
        return run_cached_job(
            request, root / name, lambda run: [p.save(run.folder) for p in parts]
        ).folder

    spec, by_score = warplab.load(pretrained.folder).spec, {}
    for seed in range(100):
        torch.manual_seed(seed)
        encoder = Encoder(replace(spec, layer=("block1", "embedding")[seed % 2]))
        (score,) = compute_validation_accuracies(encoder, shapes, [encoder.spec.layer]).values()
        by_score[score] = encoder
        if len(by_score) == 3:
            break
    ranked = zip(("worst", "middle", "best"), sorted(by_score), strict=True)
    run_directories = {name: save_run(name, by_score[score]) for name, score in ranked}
    for name, value in (("collapsed", 0.0), ("diverged", torch.nan)):
        encoder = Encoder(spec)
        next(encoder.parameters()).data.fill_(value)
        run_directories[name] = save_run(name, encoder)
    return run_directories


class Server:
    """An `mlflow` command that listens on loopback."""

    def __init__(self, arguments):
        with socket.socket() as port_socket:
            port_socket.bind(("127.0.0.1", 0))
            self.port = port_socket.getsockname()[1]
        self.url, self.arguments, self.process = f"http://127.0.0.1:{self.port}", arguments, None

    def start(self):
        programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.process = subprocess.Popen(
            ["mlflow", *self.arguments, "--host=127.0.0.1", f"--port={self.port}", "--workers=1"],
            env=os.environ | {"PATH": programs, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            start_new_session=True,
        )
        poll_until(self._is_healthy)
        return self

    def _is_healthy(self):
        assert self.process.poll() is None, "the server exited"
        try:
            return requests.get(f"{self.url}/health", timeout=30).ok
        except requests.ConnectionError:
            return False

    def send_signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.poll() is None:
            self.send_signal(signal.SIGKILL)
            self.process.wait()


@pytest.fixture(scope="module")
def start_server():
    """Return a function that runs `mlflow` with its arguments, until the module's tests end."""
    servers = []

    def start_mlflow(*arguments):
        servers.append(Server(arguments))
        return servers[-1].start()

    yield start_mlflow
    for server in servers:
        server.kill()
