"""Measure the accuracy gain of distillation, and the end-to-end time of every command.

python benchmarks/distil.py encoder CIFAR10 [--minutes 3]     `distil` versus `warp`
python benchmarks/distil.py classifier EUROSAT --out DIR      a student versus its teacher

Both take a prepared dataset with a test split. benchmarks/lightly_train_distil.py is the baseline.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import warplab
from warplab.core.runs import Run
from warplab.data.dataset import Dataset

LABELS_PER_CLASS = 4


def time_command(*arguments, **settings):
    overrides = [f"--set={key}={value}" for key, value in settings.items()]
    start = time.perf_counter()
    command = [
        sys.executable,
        "-m",
        "warplab",
        *map(str, arguments),
        *overrides,
        "--set=tracking=false",
    ]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def benchmark_encoder(options, temporary_directory):
    """Compare `distil`, starting from an empty feature cache, with `warp` trained as long."""
    os.environ["WARPLAB_CACHE"] = str(temporary_directory / "cache")
    minutes, subset = options.minutes, {"subset.images": options.images}
    for method in ("distil", "warp"):
        run, settings = (
            temporary_directory / method,
            {"pretrain.method": method, "pretrain.minutes": minutes},
        )
        seconds = time_command(
            "pretrain", "--data", options.data, "--out", run, **settings | subset
        )
        minutes = Run.open(run).pretraining_metrics.seconds / 60
        config = warplab.load_config({"tracking": False, "pretrain.foundation": None} | subset)
        scores = warplab.evaluate(run, options.data, temporary_directory / "scores", config).scores
        print(f"{method}: {seconds:.0f} s, test kNN {scores.get('test', 'knn')}", flush=True)


def benchmark_classifier(options, temporary_directory):
    """Compare teacher and student on `test`, from 4 labels per class and no validation labels."""
    dataset, output_directory = Dataset.open(options.data), options.out or temporary_directory
    train, data_directory = dataset.train, output_directory / "data"
    is_labeled = np.isin(np.arange(len(train)), train.sample_per_class(LABELS_PER_CLASS, 0))
    labels = np.where(is_labeled, train.labels, -1)
    np.savez(temporary_directory / "images.npz", images=train.get_images(), labels=labels)
    config = warplab.load_config({"tracking": False, "data.flip": dataset.info.flip})
    warplab.prepare(temporary_directory / "images.npz", data_directory, config)

    def create_run(command, name, *model, **settings):
        seconds = time_command(
            command, *model, "--data", data_directory, "--out", output_directory / name, **settings
        )
        print(f"{name}: trained in {seconds:.0f} s", flush=True)
        return output_directory / name

    no_baseline = {"transfer.control": False}
    adapted = options.adapted or create_run("pretrain", "adapted", **{"pretrain.method": "adapt"})
    teacher = create_run("transfer", "teacher", adapted, **no_baseline)
    distil_settings = {"pretrain.method": "distil", "methods.distil.teacher": adapted}
    overrides = dict(setting.split("=") for setting in options.set)
    small_encoder = create_run("pretrain", "small", **distil_settings | overrides)
    student = create_run(
        "transfer",
        "student",
        small_encoder,
        **no_baseline | overrides | {"transfer.teacher": teacher},
    )
    for run in map(Run.open, (teacher, student)):
        predictions = np.array(warplab.load(run.folder).classify(dataset.test.get_images()), int)
        cost, estimate = run.scores.details.costs["own"], run.scores.get_headline()
        accuracy = 100 * (predictions == dataset.test.labels).mean()
        print(
            f"{run.folder.name}: test {accuracy:.1f}, estimated "
            f"accuracy {estimate}, {cost.size_bytes / 1e6:.2f} MB, {cost.latency_ms:.2f} ms"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["encoder", "classifier"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=2.4)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--out", type=Path, help="keeps the runs, so that a repeat skips them")
    parser.add_argument("--adapted", type=Path, help="an `adapt` run on the training images")
    parser.add_argument("--set", action="append", default=[], help="for the student")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        {"encoder": benchmark_encoder, "classifier": benchmark_classifier}[options.part](
            options, Path(temporary_directory)
        )
