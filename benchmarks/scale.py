"""Measure the memory of `decoupling` pretraining and evaluation on a huge dataset. Linux only.

    python benchmarks/scale.py SCRATCH --images 1000000 [--cap-gb 3]

The images are noise. Anonymous memory is what the kernel cannot evict: the memory map's pages
are not part of it. --cap-gb is a hard limit on it, so a larger dataset must stream.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from warplab.core.atomic_io import FORMAT_VERSION, write_json

CHUNK_SIZE, CLASS_COUNT = 10_000, 10


def write_dataset(directory, image_count, size):
    counts, rng = {"train": image_count, "val": 5000, "test": 5000}, np.random.default_rng(0)
    for split, count in counts.items():
        (directory / split).mkdir(parents=True, exist_ok=True)
        shape = (count, size, size, 3)
        array = np.lib.format.open_memmap(directory / split / "images.npy", "w+", np.uint8, shape)
        for start in range(0, count, CHUNK_SIZE):
            chunk = array[start : start + CHUNK_SIZE]
            chunk[:] = rng.integers(0, 256, chunk.shape, np.uint8)
        np.save(directory / split / "labels.npy", np.arange(count) % CLASS_COUNT)
    info = {"format_version": FORMAT_VERSION, "name": "noise", "source": None, "flip": True}
    info |= {"hash": f"{image_count}-{size}", "counts": counts, "mean": [128] * 3, "std": [74] * 3}
    info |= {
        "classes": list(map(str, range(CLASS_COUNT))),
        "preprocessing": {"size": size, "channels": 3},
    }
    write_json(directory / "dataset.json", info)


def measure_command(arguments, limit_gb):
    def set_memory_limit():
        if limit_gb:
            resource.setrlimit(resource.RLIMIT_DATA, (int(limit_gb * 1e9),) * 2)

    start, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "warplab", *map(str, arguments), "--set=tracking=false"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=set_memory_limit) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            memory = process.memory_info()
            peak_bytes = max(peak_bytes, memory.rss - memory.shared)
            time.sleep(0.02)
    seconds = time.perf_counter() - start
    print(
        f"{arguments[0]}: exit {child.returncode}, {seconds:.0f} s, "
        f"{peak_bytes / 1e9:.2f} GB anonymous"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--cap-gb", type=float)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    data, run = options.scratch / "data", options.scratch / "run"
    write_dataset(data, options.images, options.size)
    print(f"dataset: {(data / 'train' / 'images.npy').stat().st_size / 1e9:.2f} GB")
    overrides = ["pretrain.method=decoupling", "pretrain.epochs=0.01", *options.set]
    measure_command(
        ["pretrain", "--data", data, "--out", run, *(f"--set={setting}" for setting in overrides)],
        options.cap_gb,
    )
    evaluate_arguments = ["evaluate", run, "--data", data, "--out", options.scratch / "scores"]
    # Extracting the foundation model's features would take hours.
    measure_command([*evaluate_arguments, "--set=pretrain.foundation=null"], options.cap_gb)
