"""Small synthetic images, and encoders for image file formats."""

import io
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from pydicom import Dataset
from pydicom.uid import CTImageStorage, generate_uid


def create_scene(seed=0, bands=3, height=16, width=16):
    """Return a uint8 H×W×C image: each band is a noisy 0-255 gradient in a random direction."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:height, :width]
    angles = rng.uniform(0, 2 * np.pi, bands)
    gradients = y[..., None] * np.sin(angles) + x[..., None] * np.cos(angles)
    gradients += rng.normal(0, 1, gradients.shape)
    gradients -= gradients.min((0, 1))
    return (255 * gradients / gradients.max((0, 1))).round().astype(np.uint8)


def encode_image(image, format_name, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format_name, **options)
    return file.getvalue()


def encode_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def encode_dicom(values, photometric="MONOCHROME2", bits=None, compression=None, **tags):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = CTImageStorage, generate_uid()
    dataset.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    for name, value in tags.items():
        setattr(dataset, name, value)
    if compression:
        dataset.compress(compression)
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def write_files(directory, files):
    """Write `files`, a dict of relative paths and contents, and return `directory`."""
    directory = Path(directory)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory
