"""Kill commands at random, during publication and during cleanup; compare with unkilled runs.

python benchmarks/kills.py SOURCE SCRATCH --kills 30
"""

import argparse
import collections
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

SETTINGS = [
    "data.size=16",
    "pretrain.method=decoupling",
    "pretrain.epochs=2",
    "pretrain.checkpoint_seconds=0.3",
    "transfer.epochs=5",
    "transfer.checkpoint_seconds=0.3",
    "ablate.seeds=[0]",
    "ablate.grid={pretrain.epochs: [0.5, 1]}",
]
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
TRIAL_COUNT = 3


def list_stages(source):
    """Return each command's arguments, and the output file that must match the reference run."""
    data = ["--data", "prepare"]
    return [
        (["prepare", source], "train/images.npy"),
        (["pretrain", *data], "encoder.safetensors"),
        (["transfer", "pretrain", *data], "encoder.safetensors"),
        (["ablate", *data], "metrics.json"),
        (["tune", *data, "--trials", TRIAL_COUNT], "study.json"),
    ]


def run_command(arguments, directory, should_kill=None, signal_number=None):
    """Run a command, and return whether it finished without being signaled.

    `signal_number` is sent as soon as `should_kill(elapsed_seconds)` is true.
    """
    command = [sys.executable, "-m", "warplab", *map(str, arguments), "--out", arguments[0]]
    command += [f"--set={setting}" for setting in SETTINGS]
    with (directory / "log").open("a") as log:
        child = subprocess.Popen(
            command, cwd=directory, stdout=log, stderr=log, preexec_fn=restore_sigint_handler
        )
        start = time.perf_counter()
        while child.poll() is None:
            if should_kill and should_kill(time.perf_counter() - start):
                child.send_signal(signal_number)
                child.wait()
                return False
            time.sleep(0.0002)
    if child.returncode:
        raise SystemExit(f"{arguments[0]} failed; see {directory / 'log'}.")
    return True


def make_kill_condition(kind, output_directory, delay_seconds):
    """Return a predicate of the elapsed seconds that is true when the command should be killed.

    By `kind`, that is after `delay_seconds`, at the start of publication, or during the cleanup
    that follows it.
    """
    staging_directory = output_directory.with_name(f".{output_directory.name}.warplab")
    if kind == "publication":  # the last file written before the result is renamed
        return lambda _: (
            any(staging_directory.glob("[!.]*/folder/.warplab.json"))
            or (staging_directory / ".trash").exists()
        )
    if kind == "clean-up":
        return lambda _: (staging_directory / ".trash").exists()
    return lambda seconds: seconds >= delay_seconds


def restore_sigint_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it


def read_result(directory, command, file_name):
    content = (directory / command / file_name).read_bytes()
    if command != "tune":
        return content
    trials = json.loads(content)["trials"]  # a retry is a new trial, so only the count must agree
    return sum(trial["state"] in ("complete", "pruned") for trial in trials)


def list_tracked_runs(directory):
    with sqlite3.connect(directory / "mlflow.db") as database:
        query = """select value, status from runs join tags using (run_uuid)
                   where key = 'warplab.command' and value != 'trial'"""
        return sorted(database.execute(query))


def main(source, scratch, kills):
    rng, reference_directory, seconds = random.Random(0), scratch / "calm", {}
    reference_directory.mkdir(parents=True)
    for arguments, _ in list_stages(source):
        start = time.perf_counter()
        run_command(arguments, reference_directory)
        seconds[arguments[0]] = time.perf_counter() - start
    kill_counts = collections.Counter()
    while sum(kill_counts.values()) < kills:
        interrupted_directory = scratch / "rough"
        shutil.rmtree(interrupted_directory, ignore_errors=True)
        interrupted_directory.mkdir()
        for arguments, file_name in list_stages(source):
            name = arguments[0]
            # The second time, `prepare` replaces its earlier result.
            for kinds in (["random", "random", "publication"], ["publication", "clean-up"]):
                for kind in kinds:
                    should_kill = make_kill_condition(
                        kind, interrupted_directory / name, rng.uniform(0.1, 0.9) * seconds[name]
                    )
                    if run_command(
                        arguments, interrupted_directory, should_kill, rng.choice(SIGNALS)
                    ):
                        break
                    kill_counts[kind] += 1
                run_command(arguments, interrupted_directory)
                if read_result(interrupted_directory, name, file_name) != read_result(
                    reference_directory, name, file_name
                ):
                    raise SystemExit(
                        f"{name} produced a different {file_name}; see {interrupted_directory}."
                    )
        actual_runs = list_tracked_runs(interrupted_directory)
        expected_runs = list_tracked_runs(reference_directory)
        if actual_runs != expected_runs:
            raise SystemExit(f"MLflow has {actual_runs}, not {expected_runs}.")
        print(
            f"Results are identical after {sum(kill_counts.values())} kills: {dict(kill_counts)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=lambda text: Path(text).resolve())
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--kills", type=int, default=30)
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    main(**vars(parser.parse_args()))
