"""The worker process that the stages of one `dvc repro` share. A Python process replaces DVC."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from processes import wait_until

import warplab

pytestmark = pytest.mark.slow

DRIVER_PROGRAM = Path(__file__).parents[1] / "programs" / "run_stages.py"


@pytest.fixture
def driver(make_config, shapes_directory, monkeypatch):
    """A process that runs each line of its stdin as a stage, and prints the exit code."""
    config = make_config({"compare": ["regression", "simclr"], "pretrain.checkpoint_seconds": 1})
    Path("runs/.inputs").mkdir(parents=True)
    Path("params.yaml").write_text(config.model_dump_json())
    warplab.prepare(shapes_directory, "data/prepared", config)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, DRIVER_PROGRAM], text=True, **pipes) as process:
        yield process


def start_stage(driver, arguments):
    print(arguments, file=driver.stdin, flush=True)


def read_output(driver):
    """Return the lines that a stage printed, the last of which is its exit code."""
    lines = []
    while not (lines and lines[-1].lstrip("-").isdigit()):
        lines.append(next(driver.stdout).strip())
    return lines


def list_workers():
    return [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if "warplab.cli.stage_worker" in (process.info["cmdline"] or ())
        and process.info["cwd"] == str(Path.cwd())
    ]


def wait_for_no_worker(timeout=20):
    deadline = time.monotonic() + timeout
    while list_workers():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start_long_stage(driver):
    """Return the stage's command and the worker, once the training has begun."""
    text = Path("params.yaml").read_text()
    Path("params.yaml").write_text(text.replace('"epochs":1.0', '"epochs":10000', 1))
    start_stage(driver, "pretrain --method regression")
    wait_until(lambda: any(Path("runs").rglob("history.json")), driver)
    (worker,) = list_workers()
    return worker.parent(), worker


def test_stages_share_a_worker_that_exits_with_dvc(driver):
    workers = []
    for method in ("regression", "simclr"):
        start_stage(driver, f"pretrain --method {method}")
        assert read_output(driver)[-1] == "0"
        assert warplab.load(f"runs/pretrain/{method}").spec.size == 16
        workers += list_workers()
    assert len(workers) == 2 and workers[0] == workers[1]
    driver.stdin.close()
    wait_for_no_worker()
    assert not list(Path("runs/.inputs").glob("*.sock"))


def test_failed_stage_reports_its_error_and_ends_the_worker(driver):
    start_stage(driver, "choose")
    assert read_output(driver) == ["1"]
    assert driver.stderr.readline().startswith("error: No method in `compare` could run")
    wait_for_no_worker()


def test_killing_the_command_stops_the_training(driver):
    command, _ = start_long_stage(driver)
    command.kill()
    assert read_output(driver) == [str(-signal.SIGKILL)]
    wait_for_no_worker()


def test_killed_worker_fails_the_stage_and_is_replaced(driver):
    _, worker = start_long_stage(driver)
    os.kill(worker.pid, signal.SIGKILL)
    assert read_output(driver) == ["1"]
    start_stage(driver, "evaluate --method simclr")
    assert read_output(driver) == ["There is no simclr encoder to evaluate.", "0"]
