"""Signals, write failures and torchrun, with real processes."""

import resource
import signal
import sys
from pathlib import Path

import pytest
import torch
from processes import build_command, run_to_completion, start_process, wait_until

from warplab.core.runs import Run, find_runs
from warplab.training.checkpoints import load_checkpoint

pytestmark = pytest.mark.slow

LONG_RUN_SETTINGS = {"pretrain__method": "decoupling", "pretrain__epochs": 20}
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def get_checkpoint_mtime(pattern="*/state"):
    """Return the newest checkpoint's modification time in nanoseconds, or 0 if there is none."""
    try:
        return max(
            (
                path.stat().st_mtime_ns
                for path in Path().glob(f".out.warplab/{pattern}/checkpoint.pt")
            ),
            default=0,
        )
    except FileNotFoundError:
        return 0


def signal_after_checkpoint(arguments, signal_number, pattern="*/state"):
    before = get_checkpoint_mtime(pattern)
    with start_process(arguments) as process:
        wait_until(lambda: get_checkpoint_mtime(pattern) > before, process)
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert process.returncode != 0
    return stderr


def read_weights(directory):
    return Path(directory, "encoder.safetensors").read_bytes()


def test_pretraining_resumes_exactly_after_each_signal(shapes):
    arguments = build_command("pretrain", "--data", shapes.folder, **LONG_RUN_SETTINGS)
    run_to_completion([*arguments, "--out=uninterrupted"])
    arguments += ["--out=out", "--set=pretrain.checkpoint_seconds=0"]
    signal_after_checkpoint(arguments, signal.SIGKILL, "*/state/pu1")
    [(first, _)] = find_runs(Path("out"))
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        assert "Traceback" not in signal_after_checkpoint(arguments, signal_number)
        assert not Path("out").exists()
    assert "pretrain: continuing" in run_to_completion(arguments)
    assert read_weights("out") == read_weights("uninterrupted")
    assert (
        Path("out/pu_weights.npy").read_bytes() == Path("uninterrupted/pu_weights.npy").read_bytes()
    )
    assert Run.open(Path("out")).record.id == first.record.id


def test_transfer_resumes_exactly_after_sigkill(shapes, pretrained):
    arguments = build_command(
        "transfer", pretrained.folder, "--data", shapes.folder, transfer__epochs=20
    )
    arguments.append("--set=transfer.mode=finetune")
    run_to_completion([*arguments, "--out=uninterrupted"])
    arguments += ["--out=out", "--set=transfer.checkpoint_seconds=0"]
    signal_after_checkpoint(arguments, signal.SIGKILL)
    assert "transfer: continuing" in run_to_completion(arguments)
    assert read_weights("out") == read_weights("uninterrupted")


def test_parallel_ablation_resumes_after_sigkill(shapes):
    grid = {
        "ablate__seeds": [0, 1],
        "ablate__grid": "{pretrain.lr: [0.01]}",
        "pretrain__epochs": 40,
    }
    arguments = build_command(
        "ablate", "--data", shapes.folder, **grid, pretrain__checkpoint_seconds=0
    )
    with start_process([*arguments, "--out=out", "--workers=2"]) as process:
        wait_until(lambda: any(Path().glob("out/cells/.*/*/state/previous.pt")), process)
        process.kill()
        process.stderr.read()  # returns once the orphaned workers have exited
    assert "continuing" in run_to_completion([*arguments, "--out=out"])
    assert "std" in Run.open(Path("out")).metrics["val"]["knn"]["pretrain.lr=0.01"]


def test_failed_write_prints_one_line_and_leaves_no_output(shapes):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    arguments = build_command("pretrain", "--data", shapes.folder, "--out=out", pretrain__epochs=2)
    with start_process(arguments, preexec_fn=limit_file_size) as process:
        stderr = process.stderr.read()
    assert process.returncode == 1 and stderr.startswith("error:") and stderr.count("\n") == 1
    assert not Path("out").exists()


@pytest.fixture
def loopback(monkeypatch):
    if not Path("/sys/class/net/lo").exists():
        pytest.skip("needs Linux's loopback interface")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_two_ranks_resume_exactly_as_one_mlflow_run(shapes, loopback):
    settings = LONG_RUN_SETTINGS | {
        "pretrain__batch_size": 21,
        "pretrain__epochs": 8,
        "tracking": "true",
    }
    arguments = build_command("pretrain", "--data", shapes.folder, launcher=TORCHRUN, **settings)
    run_to_completion([*arguments, "--out=uninterrupted", "--set=tracking=false"])
    arguments += ["--out=out", "--set=pretrain.checkpoint_seconds=0"]
    signal_after_checkpoint(arguments, signal.SIGTERM)
    assert load_checkpoint(next(Path().glob(".out.warplab/*/state")))["course"]["progress"] < 1
    assert "pretrain: continuing" in run_to_completion(arguments)
    assert read_weights("out") == read_weights("uninterrupted")
    assert Run.open(Path("out")).record.world_size == 2

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    runs = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    assert [run.info.status for run in runs] == ["FINISHED"]


def test_adapt_resumes_exactly_on_two_ranks(shapes, foundation, loopback):
    settings = {"pretrain__method": "adapt", "pretrain__foundation": foundation}
    settings |= {"pretrain__size": 48, "pretrain__epochs": 40}
    arguments = build_command("pretrain", "--data", shapes.folder, launcher=TORCHRUN, **settings)
    run_to_completion([*arguments, "--out=uninterrupted"])
    arguments += ["--out=out", "--set=pretrain.checkpoint_seconds=0"]
    signal_after_checkpoint(arguments, signal.SIGTERM)
    assert "pretrain: continuing" in run_to_completion(arguments)
    assert read_weights("out") == read_weights("uninterrupted")


def test_ranks_agree_on_bank_and_weights_and_transfer_runs(shapes, pretrained, loopback):
    program = Path(__file__).with_name("programs") / "train_on_each_rank.py"
    run_to_completion([sys.executable, *TORCHRUN, program, shapes.folder, pretrained.folder])
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert all(map(torch.equal, first, second))
    assert (first[0] != first[1]).any(1).sum() >= 12
    assert Run.open(Path("out")).record.world_size == 2
