"""A table of noise images with patient IDs, and a search for its traces in files."""

import hashlib
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

DIAGNOSES = ("benign", "malignant")


def write_patient_table(directory, count=40):
    """Write `count` non-square images, two for each patient, and return the path of their table."""
    directory.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(0), ["path,label,group"]
    for index in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((28, 20), Image.Resampling.BICUBIC).save(directory / f"scan-{index}.png")
        rows.append(f"scan-{index}.png,{DIAGNOSES[index // 2 % 2]},MRN{index // 2}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


def find_traces(path, data):
    """Return the files at or under `path` with a path, a hash or pixels of `data`'s images."""
    identities = data.train.get_identifiers()
    hashes = [*identities["content"].tolist(), *identities["group"].tolist()]
    for index in range(len(data.train) // 2):
        digest = hashlib.sha256(f"mrn{index}/{DIAGNOSES[index % 2]}".encode()).digest()
        hashes.append(int.from_bytes(digest[:8]))
    traces = [b"scan-", "scan-".encode("utf-32-le"), b"MRN1"]
    traces += [
        encoded
        for value in hashes
        if value
        for encoded in (b"%d" % value, value.to_bytes(8, "little"))
    ]
    traces += [image[0].tobytes() for image in data.train.get_images()]
    files = [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]
    assert files
    return [
        file.name
        for file in files
        if file.suffix == ".png" or any(map(read_decompressed(file).__contains__, traces))
    ]


def read_decompressed(file):
    if not zipfile.is_zipfile(file):
        return file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))
