"""Reading and decoding images leave process-wide settings unchanged."""

import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from image_factories import create_scene, encode_image, encode_tiff, write_files
from PIL import Image, PngImagePlugin

from warplab.data.decode import ImageDecodeError, Preprocessing, decode_image
from warplab.data.decode.pillow_limits import raise_pillow_limits

PROGRAM = Path(__file__).parents[1] / "programs" / "check_data_global_state.py"
LOW_LIMIT = 100  # below half of the 256 pixels of `create_scene`, so Pillow would raise an error


@pytest.fixture
def _lower_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", LOW_LIMIT)


def test_import_and_concurrent_prepare_leave_global_state_unchanged():
    pillow_heif.from_bytes("RGB", (16, 16), create_scene(0).tobytes()).save(heic := io.BytesIO())
    files = {
        "a.heic": heic.getvalue(),
        "b.tif": encode_tiff(create_scene(1)),
        "c.png": encode_image(create_scene(2), "PNG", icc_profile=bytes(1_500_000)),
    }
    long_cell = "x" * 200_000  # above the default of `csv.field_size_limit`
    table = "\n".join(["path,notes", *(f"{name},{long_cell}" for name in files)])
    source = write_files("source", files | {"table.csv": table}) / "table.csv"
    process = subprocess.run([sys.executable, PROGRAM, source], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_image_above_default_pillow_limit_is_decoded():
    file = encode_image(Image.new("1", (14_000, 13_000), 1), "PNG")
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(file))
    assert (decode_image(file, Preprocessing(16, 1)) == 255).all()


@pytest.mark.usefixtures("_lower_pixel_limit")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "GIF", "WEBP", "TIFF", "AVIF"])
def test_images_above_limit_are_decoded_in_threads(format_name):
    image = Image.fromarray(create_scene())
    file = encode_image(image.quantize() if format_name == "TIFF" else image, format_name)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(decode_image, [file] * 100, [Preprocessing(16, 3)] * 100))
    assert all(np.array_equal(pixels, results[0]) for pixels in results)
    assert Image.MAX_IMAGE_PIXELS == LOW_LIMIT


@pytest.mark.usefixtures("_lower_pixel_limit")
def test_limit_stays_raised_until_last_thread_finishes():
    has_started, may_finish = threading.Event(), threading.Event()

    def read_limit_later():
        with raise_pillow_limits():
            has_started.set()
            may_finish.wait(60)
            return Image.MAX_IMAGE_PIXELS

    with ThreadPoolExecutor(1) as pool:
        with raise_pillow_limits():
            future = pool.submit(read_limit_later)
            has_started.wait(60)
        may_finish.set()
    assert (future.result(), Image.MAX_IMAGE_PIXELS) == (256_000_000, LOW_LIMIT)


@pytest.mark.usefixtures("_lower_pixel_limit")
def test_limits_are_restored_after_decode_error():
    text_limit = PngImagePlugin.MAX_TEXT_CHUNK
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode_image(encode_image(create_scene(), "PNG")[:200], Preprocessing(16, 3))
    assert (LOW_LIMIT, text_limit) == (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK)


@pytest.mark.usefixtures("_lower_pixel_limit")
def test_limit_that_application_sets_during_decoding_is_kept():
    with raise_pillow_limits():
        Image.MAX_IMAGE_PIXELS = None
    assert Image.MAX_IMAGE_PIXELS is None
