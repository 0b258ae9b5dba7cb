"""`warplab tune` in subprocesses: termination signals, parallel workers and PostgreSQL."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import optuna
import pytest
from postgres import postgres  # noqa: F401
from sqlalchemy import make_url

from warplab.api.tuning import tune
from warplab.core.errors import WarplabError
from warplab.core.runs import Run

pytestmark = pytest.mark.slow

SETTINGS = {
    "pretrain.method": "regression",
    "pretrain.epochs": 8,
    "pretrain.batch_size": 16,
    "pretrain.checkpoint_seconds": 0,
    "tune.prune": False,
    "tune.checks": 0,
}


@contextmanager
def start_tune_process(data, output_directory, *options, **environment):
    settings = SETTINGS | {"device": "cpu", "tracking": False}
    command = [
        sys.executable,
        "-m",
        "warplab",
        "tune",
        "--data",
        data.folder,
        "--out",
        output_directory,
    ]
    command += [*options, *(f"--set={key}={value}" for key, value in settings.items())]
    with (
        Path(f"{output_directory}.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def wait_for_checkpoint(process, output_directory, trial_number):
    """Wait until trial `trial_number` has a checkpoint, and return its run record."""
    work_directory = Path(output_directory, "trials", f".{trial_number:04}.warplab")
    while not any(work_directory.glob("*/state/[!.]*")):
        assert process.poll() is None, Path(f"{output_directory}.log").read_text()
        time.sleep(0.005)
    return Run.open(next(work_directory.glob("*/folder"))).record


def get_trial_outcomes(run):
    return [(t["params"], t["state"], t["value"]) for t in run.read("study.json")["trials"]]


@pytest.fixture(scope="module")
def uninterrupted_study(shapes, make_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    config = make_config(SETTINGS | {"pretrain.checkpoint_seconds": 60})
    return tune(
        shapes.folder,
        directory / "out",
        config,
        trials=3,
        storage=f"sqlite:///{directory}/optuna.db",
    )


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_resumed_study_matches_uninterrupted_study(
    stop_signal, uninterrupted_study, shapes, make_config, capsys
):
    with start_tune_process(shapes, "out", "--trials=3") as process:
        record = wait_for_checkpoint(process, "out", 1)
        process.send_signal(stop_signal)
        assert process.wait() != 0
    parent_id = Run.open(Path("out")).record.id

    run = tune(shapes.folder, "out", make_config(SETTINGS), trials=3)
    stderr = capsys.readouterr().err
    assert "trial-0001: continuing from step" in stderr
    assert ("Trial 1 was killed" in stderr) == (stop_signal == signal.SIGKILL)
    assert run.record.id == parent_id
    assert Run.open(Path("out/trials/0001")).record.id == record.id
    assert get_trial_outcomes(run) == get_trial_outcomes(uninterrupted_study)
    weights = [
        (r.folder / "trials/0001/encoder.safetensors").read_bytes()
        for r in (run, uninterrupted_study)
    ]
    assert weights[0] == weights[1]


def test_workers_share_new_sqlite_file(shapes, make_config):
    run = tune(shapes.folder, "out", make_config({"tune.prune": False}), trials=4, workers=2)
    assert run.metrics["trials"] == {"complete": 4}
    assert len({str(params) for params, _, _ in get_trial_outcomes(run)}) == 4
    assert len(list(Path("out/trials").glob("0*"))) == 4


def test_workers_share_postgresql_and_resume_killed_trial(postgres, shapes):  # noqa: F811
    url, options = postgres(), ("--trials=4", "--study=team")
    with (
        start_tune_process(shapes, "a", *options, "--storage", url) as a,
        start_tune_process(shapes, "b", *options, WARPLAB_STORAGE=url) as b,
    ):
        while not (checkpoints := list(Path().glob("[ab]/trials/.*.warplab/*/state/[!.]*"))):
            assert a.poll() is None, Path("a.log").read_text()
            time.sleep(0.005)
        killed_worker, surviving_worker, output_directory = (
            (a, b, "b") if checkpoints[0].parts[0] == "a" else (b, a, "a")
        )
        killed_worker.kill()
        assert surviving_worker.wait(120) == 0, Path(f"{output_directory}.log").read_text()

    trials = optuna.load_study(study_name="team", storage=url).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 4
    assert sum("kills" in trial.user_attrs for trial in trials) == 1
    assert (
        len({str(params) for params, _, _ in get_trial_outcomes(Run.open(Path(output_directory)))})
        == 4
    )
    password = make_url(url).password.encode()
    assert not [
        path for path in Path().rglob("*") if path.is_file() and password in path.read_bytes()
    ]


def test_authentication_error_omits_password(postgres, shapes, make_config):  # noqa: F811
    url = make_url(postgres()).set(password="hunter2").render_as_string(hide_password=False)
    with pytest.raises(WarplabError, match="password authentication failed") as error:
        tune(shapes.folder, "out", make_config(), storage=url)
    assert "hunter2" not in str(error.value)
    assert "\n" not in str(error.value)
