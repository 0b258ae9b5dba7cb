"""Time `prepare` against one torchvision ImageFolder pass, and measure its memory growth.

    python benchmarks/prepare.py [--small 60000] [--photos 100]

The images are generated. Every measurement runs in a new process, with a warm disk cache. Imports
are not timed; starting `prepare`'s workers, splitting and writing are. Needs Linux or macOS.
"""

import argparse
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

CLASS_COUNT = 10
DISTINCT_PHOTO_COUNT = 10


def generate_image(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Return smooth shapes with sensor noise, which compress about as well as a photo."""
    coarse = Image.fromarray(rng.integers(8, 240, (height // 8, width // 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(0, 12, (height, width, 1), np.uint8))


def generate_files(directory: Path, count: int, use_photos: bool) -> None:
    """Write `count` images to `all/`, and hard-link a tenth of them into `tenth/`."""
    rng = np.random.default_rng(0)
    contents = []
    for _ in range(DISTINCT_PHOTO_COUNT if use_photos else 0):
        generate_image(rng, 4000, 3000).save(buffer := io.BytesIO(), "JPEG", quality=85)
        contents.append(buffer.getvalue())
    for name in ("all", "tenth"):
        for label in range(min(CLASS_COUNT, count // 10)):
            (directory / name / str(label)).mkdir(parents=True)
    for index in range(count):
        name = f"{index % min(CLASS_COUNT, count // 10)}/{index}.{'jpg' if use_photos else 'png'}"
        if use_photos:
            (directory / "all" / name).write_bytes(contents[index % len(contents)])
        else:
            generate_image(rng, 32, 32).save(directory / "all" / name, compress_level=1)
        if index < count // 10:
            os.link(directory / "all" / name, directory / "tenth" / name)
    os.sync()  # otherwise `prepare`'s timed flush would include these files


def make_image_folder_job(directory: Path, size: int) -> Callable[[], object]:
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    return lambda: sum(1 for _ in ImageFolder(directory, transforms.Compose(steps)))


def make_prepare_job(directory: Path, size: int) -> Callable[[], object]:
    from warplab.api.data import prepare
    from warplab.core.config.loading import apply_overrides
    from warplab.core.config.schema import Config

    config = apply_overrides(Config(), {"data.size": size})
    return lambda: prepare(directory, directory.with_suffix(".prepared"), config)


def make_stream_job(directory: Path, size: int) -> Callable[[], object]:
    from warplab.data.decode import Preprocessing
    from warplab.data.stream import stream_images

    return lambda: sum(1 for _ in stream_images(directory, Preprocessing(size, 3), 256))


def measure_job(
    make_job: Callable[..., Callable[[], object]], *arguments: object
) -> tuple[float, float]:
    """Return the seconds that the job takes, and the peak RSS in MB of the largest process."""
    job = make_job(*arguments)
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, max(usage.ru_maxrss for usage in usages) / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", type=int, default=60_000, help="32×32 PNG files; 0 skips them")
    parser.add_argument("--photos", type=int, default=100, help="12-megapixel JPEGs; 0 skips them")
    options = parser.parse_args()
    rows = [
        "| Input | ImageFolder | `prepare` | Speed-up | `prepare` memory, 10% → all "
        "| Streaming memory, 10% → all |",
        "|---|---|---|---|---|---|",
    ]
    cases = [("32×32 PNGs", options.small, 32, False), ("12-MP JPEGs", options.photos, 64, True)]
    for name, count, size, use_photos in (case for case in cases if case[1]):
        with tempfile.TemporaryDirectory() as temporary_directory:
            tenth_directory, full_directory = (
                Path(temporary_directory, "tenth"),
                Path(temporary_directory, "all"),
            )
            run_in_subprocess(generate_files, Path(temporary_directory), count, use_photos)
            baseline_seconds, _ = run_in_subprocess(
                measure_job, make_image_folder_job, full_directory, size
            )
            seconds, peak_mb = run_in_subprocess(
                measure_job, make_prepare_job, full_directory, size
            )
            tenth_peak_mb, stream_tenth_peak_mb, stream_peak_mb = (
                run_in_subprocess(measure_job, make_job, directory, size)[1]
                for make_job, directory in (
                    (make_prepare_job, tenth_directory),
                    (make_stream_job, tenth_directory),
                    (make_stream_job, full_directory),
                )
            )
        rows.append(
            f"| {count:,} {name} | {baseline_seconds:.1f} s | {seconds:.1f} s "
            f"| {baseline_seconds / seconds:.1f}× | {tenth_peak_mb:.0f} → {peak_mb:.0f} MB "
            f"| {stream_tenth_peak_mb:.0f} → {stream_peak_mb:.0f} MB |"
        )
    print("\n".join(rows))


if __name__ == "__main__":
    main()
