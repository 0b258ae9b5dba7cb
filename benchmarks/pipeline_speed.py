"""Time the default pipeline as a user runs it, relative to a plain timm loop and to the imports.

    python benchmarks/pipeline_speed.py TABLE SCRATCH [--images 2000]

TABLE is a CSV file with the columns `path` and `label`. SCRATCH is a new directory, which also gets
an empty feature cache. The weights must have been downloaded already.

A pass is the time of a float32 timm loop that embeds the images with DINOv2 at 224 px. Imports is
the time of a process that only imports torch, timm, MLflow and DVC.
"""

import argparse
import csv
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

LABELS_PER_ROUND, NEW_IMAGE_FRACTION = 60, 0.05
MODEL_NAME, PASS_IMAGE_COUNT, BATCH_SIZE = "vit_small_patch14_dinov2.lvd142m", 200, 8
IMPORTS = "import torch, timm, mlflow, dvc.repo"


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def measure_seconds_per_image(paths):
    import timm
    import torch
    from PIL import Image

    model = timm.create_model(MODEL_NAME, pretrained=True, num_classes=0, img_size=224).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)}
    transform = timm.data.create_transform(**config)

    @torch.inference_mode()
    def embed_images(batch_paths):
        model(torch.stack([transform(Image.open(path).convert("RGB")) for path in batch_paths]))

    embed_images(paths[:BATCH_SIZE])  # a warm-up
    starts = range(0, len(paths), BATCH_SIZE)
    seconds = sum(time_call(embed_images, paths[start : start + BATCH_SIZE]) for start in starts)
    return seconds / len(paths)


def run_repro(project):
    """Return the seconds of `dvc repro`, and those until it had a classifier."""
    start_time, classifier_seconds = time.perf_counter(), None
    with (project.parent / "dvc.log").open("a") as log:
        process = subprocess.Popen(["dvc", "repro"], cwd=project, stdout=log, stderr=log)
    while process.poll() is None:
        if classifier_seconds is None and (project / "runs/transfer/run.json").exists():
            classifier_seconds = time.perf_counter() - start_time
        time.sleep(0.1)
    assert process.returncode == 0, f"dvc repro failed; see {log.name}"
    return time.perf_counter() - start_time, classifier_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    args = parser.parse_args()
    scratch, project = args.scratch.absolute(), args.scratch.absolute() / "project"
    (image_directory := scratch / "images").mkdir(parents=True)
    os.environ["WARPLAB_CACHE"] = str(scratch / "cache")
    import warplab
    from warplab.core.huggingface import set_up_hub

    with args.table.open(newline="") as file:
        rows = [(args.table.parent / row["path"], row["label"]) for row in csv.DictReader(file)]
    rows = random.Random(0).sample(rows, round((1 + NEW_IMAGE_FRACTION) * args.images))
    names = [f"{index}{path.suffix}" for index, (path, _) in enumerate(rows)]

    def add_images(start, stop):
        for name, (path, _) in zip(names[start:stop], rows[start:stop], strict=True):
            shutil.copyfile(path, image_directory / name)

    def add_labels(round_index):
        indices = range(round_index * LABELS_PER_ROUND, (round_index + 1) * LABELS_PER_ROUND)
        with (project / "labels" / f"{round_index}.csv").open("w", newline="") as file:
            table_rows = [(names[index], rows[index][1]) for index in indices]
            csv.writer(file).writerows([("path", "label"), *table_rows])

    def print_row(step, seconds, unit_seconds, unit):
        print(f"| {step} | {seconds:.0f} | {seconds / unit_seconds:.1f} {unit} |", flush=True)

    set_up_hub()
    paths = [path for path, _ in rows[:PASS_IMAGE_COUNT]]
    pass_seconds = args.images * measure_seconds_per_image(paths)
    import_seconds = min(
        time_call(subprocess.run, [sys.executable, "-c", IMPORTS], check=True) for _ in range(2)
    )
    print(f"A pass takes {pass_seconds:.0f} s, and the imports {import_seconds:.1f} s.")
    print("| Step | Seconds | Ratio |\n|---|---|---|")
    add_images(0, args.images)
    warplab.init(project, source=image_directory)
    add_labels(0)
    seconds, classifier_seconds = run_repro(project)
    print_row("Until the preliminary classifier", classifier_seconds, pass_seconds, "passes")
    print_row("The first `dvc repro`", seconds, pass_seconds, "passes")
    add_labels(1)
    print_row("After 60 new labels", run_repro(project)[0], import_seconds, "× imports")
    add_images(args.images, len(rows))
    print_row("After 5% new images", run_repro(project)[0], pass_seconds, "passes")


if __name__ == "__main__":
    main()
