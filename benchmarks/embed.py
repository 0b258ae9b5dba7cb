"""Time `warplab embed` from image files to an output file, startup included.

python benchmarks/embed.py [--images 500]     DINOv2 at 224 px on 640×480 JPEGs, versus plain timm
python benchmarks/embed.py MODEL              peak memory for N and for 10 N 32×32 PNG files
"""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import warplab

DISTINCT_IMAGE_COUNT = 1000  # the other files are hard links to these


def generate_images(directory, count, size=(32, 32), suffix="png"):
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(count):
        path = directory / f"{index}.{suffix}"
        if index < DISTINCT_IMAGE_COUNT:
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).resize(size).save(path)
        else:
            path.hardlink_to(directory / f"{index % DISTINCT_IMAGE_COUNT}.{suffix}")
    return directory


def time_process(name, image_count, *arguments):
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start
    assert status == 0
    peak_mb = usage.ru_maxrss / 1024
    print(
        f"{name}: {seconds:.1f} s, {image_count / seconds:,.1f} images/s, {peak_mb:.0f} MB",
        flush=True,
    )
    return seconds


def measure_memory_growth(model, min_image_count, temporary_directory):
    for count in (min_image_count, 10 * min_image_count):
        images = generate_images(temporary_directory / str(count), count)
        for output_path in (temporary_directory / "out.parquet", temporary_directory / "out.npy"):
            name = f"{count:,} images to {output_path.suffix}"
            time_process(name, count, "-m", "warplab", "embed", model, images, "--out", output_path)


def compare_with_timm(count, temporary_directory):
    images = generate_images(temporary_directory / "images", count, (640, 480), "jpg")
    config = warplab.load_config({"tracking": False, "pretrain.method": "frozen"})
    data = warplab.prepare(
        generate_images(temporary_directory / "few", 4, (640, 480), "jpg"),
        temporary_directory / "data",
        config,
    )
    model = warplab.pretrain(data.folder, temporary_directory / "model", config).folder
    os.environ["HF_HUB_OFFLINE"] = "1"  # the weights are cached, so timm needs no Hub request
    timm_arguments = [
        Path(__file__).with_name("plain_timm.py"),
        "embed",
        images,
        temporary_directory / "plain.parquet",
    ]
    warplab_arguments = [
        "-m",
        "warplab",
        "embed",
        model,
        images,
        "--out",
        temporary_directory / "ours.parquet",
    ]
    has_bfloat16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    precisions = ("float32", "bfloat16") if has_bfloat16 else ("float32",)
    for precision in precisions:
        flags = ["--bfloat16"] if precision == "bfloat16" else []
        timm_seconds = time_process(f"timm, {precision}", count, *timm_arguments, *flags)
        warplab_seconds = time_process(
            f"warplab, {precision}", count, *warplab_arguments, f"--set=precision={precision}"
        )
        print(f"ratio, {precision}: {timm_seconds / warplab_seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--images", type=int)
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        if options.model:
            measure_memory_growth(
                options.model, options.images or 10_000, Path(temporary_directory)
            )
        else:
            compare_with_timm(options.images or 500, Path(temporary_directory))
