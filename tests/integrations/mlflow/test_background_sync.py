"""Server outages, killed processes and race conditions, with real processes."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from postgres import postgres  # noqa: F401

import warplab
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.runs import find_runs
from warplab.integrations.mlflow.background_sync import sync_in_background
from warplab.integrations.mlflow.store import open_store

pytestmark = pytest.mark.slow

JOB_PROGRAM = Path(__file__).parents[2] / "programs" / "run_tracked_job.py"


def start_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_four_concurrent_commands_sync_to_new_project(get_runs):
    processes = [start_python(JOB_PROGRAM, f"run{index}", 0) for index in range(4)]
    results = [(process.communicate()[1], process.returncode) for process in processes]
    with open_store(create=False) as store:
        assert results == [(store.format_ui_instructions("1") + "\n", 0)] * 4
        assert [run.info.status for run in get_runs(store.client).values()] == ["FINISHED"] * 4


def test_killed_command_has_killed_status_and_resumes_same_run(store, get_runs, wait_until):
    def get_statuses():
        return [run.info.status for run in get_runs(store.client).values()]

    process = start_python(JOB_PROGRAM, "run", 300)
    try:
        wait_until(lambda: get_statuses() == ["RUNNING"])
    finally:
        process.kill()
        process.communicate()
    wait_until(lambda: get_statuses() == ["KILLED"])
    run_cached_job(JobRequest("test", "run", {}), Path("run"), lambda _: None)
    warplab.sync()
    assert get_statuses() == ["FINISHED"]


def test_unreachable_server_prints_one_warning_without_password(
    shapes, make_config, monkeypatch, capfd
):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{closed_socket.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        run = warplab.pretrain(shapes.folder, "run", make_config({"tracking": True}))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        with pytest.raises(warplab.WarplabError, match="Connection refused") as error:
            warplab.sync()
    stderr = capfd.readouterr().err
    assert run.record.status == "finished"
    assert stderr.count("MLflow") == stderr.count("`warplab sync`") == 1
    assert "hunter2" not in stderr + str(error.value)


def test_concurrent_registrations_promote_best_model(project, models, shapes):
    processes = [
        start_python("-m", "warplab", "register", models[name], "--data", shapes.folder)
        for name in ("best", "middle")
    ]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [
        ("", 0)
    ] * 2
    assert warplab.pull("models:/warplab-shapes@champion", "pulled").record.name == "best"


@pytest.fixture(scope="module")
def artifact_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("artifacts")


@pytest.fixture(scope="module")
def shared_server(postgres, start_server, artifact_directory):  # noqa: F811
    return start_server(
        "server",
        f"--backend-store-uri={postgres()}",
        f"--artifacts-destination={artifact_directory}",
    )


@pytest.fixture
def server(shared_server, monkeypatch):
    """A tracking server on PostgreSQL, which MLFLOW_TRACKING_URI points to."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_server.url)
    yield shared_server
    shared_server.send_signal(signal.SIGCONT)


def test_sync_recovers_after_server_outage_during_run(server, get_runs, wait_until, capfd):
    client, rows = MlflowClient(server.url), [{"step": n, "loss": 1 / n} for n in range(1, 9)]

    def train(run):
        run.write("history.json", rows[:4])
        wait_until(lambda: run.record.id in get_runs(client))
        wait_until(lambda: get_runs(client)[run.record.id].data.metrics)
        server.send_signal(signal.SIGSTOP)  # it now accepts connections and never responds
        run.write("history.json", rows)

    with sync_in_background(Path("run")):
        local_run = run_cached_job(JobRequest("test", "run", {}), Path("run"), train)
        finish_time = time.monotonic()
    assert time.monotonic() - finish_time < 60
    assert "`warplab sync`" in capfd.readouterr().err

    server.send_signal(signal.SIGCONT)
    assert warplab.sync() == len(list(find_runs(Path()))) == 1
    assert "View run" not in capfd.readouterr().out  # MLflow's own link to each run
    run = get_runs(client)[local_run.record.id]
    steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, "train/loss"))
    assert (run.info.status, steps) == ("FINISHED", list(range(1, 9)))
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_registry_on_server_writes_no_local_store(server, artifact_directory, models, shapes):
    for name in ("middle", "best", "worst"):
        warplab.register(models[name], shapes.folder)
    assert warplab.pull("models:/warplab-shapes@champion", "pulled").record.name == "best"
    assert len(list(artifact_directory.rglob("encoder.safetensors"))) == 3
    assert [path.name for path in Path().iterdir()] == ["pulled"]
