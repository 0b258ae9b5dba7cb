"""Time `prepare` against a plain loop over each format's library, and measure its peak memory.

    python benchmarks/formats.py [CASE ...] [--scale 1]

The loop reads each file, scales it by a known range, resizes it and keeps it in an array. It makes
no splits, finds no duplicates and writes nothing. The files are synthetic (benchmarks/prepare.py).
"""

import argparse
import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom
import tifffile
from PIL import Image
from prepare import generate_image, make_prepare_job, measure_job, run_in_subprocess

pillow_heif.register_heif_opener()
DISTINCT_FILE_COUNT = 5


def generate_uint16_image(rng, side, band_count):
    planes = [np.asarray(generate_image(rng, side, side))[..., 0] for _ in range(band_count)]
    return np.dstack(planes).astype("u2") * 12 + rng.integers(0, 12, (side, side, 1), "u2")


def make_tiff_writer(side, band_count, **options):
    def write(file, rng):
        values = generate_uint16_image(rng, side, band_count)
        tifffile.imwrite(file, values, photometric="minisblack", planarconfig="contig", **options)

    return write


def write_dicom(file, rng):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.CTImageStorage, pydicom.uid.generate_uid()
    scan.set_pixel_data(generate_uint16_image(rng, 512, 1)[..., 0], "MONOCHROME2", 12)
    scan.RescaleSlope, scan.RescaleIntercept = 1, -1024
    scan.save_as(file, enforce_file_format=True)


def write_heic(file, rng):
    options = {"thumbnails": [320], "enc_params": {"preset": "ultrafast"}}  # as phones store
    generate_image(rng, 4032, 3024).save(file, "HEIF", quality=50, **options)


def write_shard(file, rng):
    with tarfile.open(fileobj=file, mode="w") as tar:
        for index in range(200):
            generate_image(rng, 320, 240).save(photo := io.BytesIO(), "JPEG")
            for suffix, content in (("cls", b"%d" % (index % 10)), ("jpg", photo.getvalue())):
                (member := tarfile.TarInfo(f"{index}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))


def convert_to_uint8(values):
    return (values.astype(np.float32) * (255 / 3072)).clip(0, 255).astype(np.uint8)


def resize_bands(pixels, size):
    if pixels.shape[0] == size:
        return pixels
    return np.dstack(
        [resize_to_square(Image.fromarray(band), size) for band in np.atleast_3d(pixels).T]
    )


def resize_to_square(image, size):
    return np.asarray(image.resize((size, size)))


def read_dicom(path, size):
    scan = pydicom.dcmread(path)
    return resize_bands(
        convert_to_uint8(pydicom.pixels.apply_rescale(scan.pixel_array, scan) + 1024), size
    )


def read_heic(path, size):
    (image := Image.open(path)).draft(None, (size, size))  # decode the thumbnail, as warplab does
    return resize_to_square(image, size)


def read_shard(path, size):
    with tarfile.open(path) as tar:
        files = (tar.extractfile(member) for member in tar if member.name.endswith(".jpg"))
        return [resize_to_square(Image.open(io.BytesIO(file.read())), size) for file in files]


def read_tiff(path, size):
    return resize_bands(convert_to_uint8(tifffile.imread(path)), size)


# name: (suffix, file count, stored size in pixels, writer, baseline reader)
CASES = {
    "tiles": ("tif", 10_000, 64, make_tiff_writer(64, 13), read_tiff),
    "scenes": ("tif", 500, 224, make_tiff_writer(1024, 4, compression="lzw"), read_tiff),
    "dicom": ("dcm", 3000, 224, write_dicom, read_dicom),
    "heic": ("heic", 200, 224, write_heic, read_heic),
    "shards": ("tar", 50, 224, write_shard, read_shard),
}


def generate_files(case, directory, count):
    suffix, _, _, write, _ = CASES[case]
    rng, contents = np.random.default_rng(0), []
    for _ in range(min(DISTINCT_FILE_COUNT, count // 10)):
        write(file := io.BytesIO(), rng)
        contents.append(file.getvalue())
    for name, total in (("all", count), ("tenth", count // 10)):
        (directory / name).mkdir()
        for index in range(total):
            (directory / name / f"{index}.{suffix}").write_bytes(contents[index % len(contents)])


def make_baseline_job(case, directory):
    _, _, size, _, read = CASES[case]
    return lambda: np.stack([read(path, size) for path in sorted(directory.iterdir())])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the file counts")
    options = parser.parse_args()
    print(
        "| Files | Plain loop | `prepare` | Speed-up | Peak memory, 10% → all |\n"
        + "|---" * 5
        + "|"
    )
    for case in options.cases or CASES:
        count, size = max(10, round(options.scale * CASES[case][1])), CASES[case][2]
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_in_subprocess(generate_files, case, directory := Path(temporary_directory), count)
            baseline_seconds, _ = run_in_subprocess(
                measure_job, make_baseline_job, case, directory / "all"
            )
            seconds, peak_mb = run_in_subprocess(
                measure_job, make_prepare_job, directory / "all", size
            )
            _, tenth_peak_mb = run_in_subprocess(
                measure_job, make_prepare_job, directory / "tenth", size
            )
        times = f"{baseline_seconds:.1f} s | {seconds:.1f} s | {baseline_seconds / seconds:.1f}×"
        print(
            f"| {count:,} {case} | {times} | {tenth_peak_mb:.0f} → {peak_mb:.0f} MB |", flush=True
        )


if __name__ == "__main__":
    main()
