"""Neither an unreadable class nor an image that exceeds the memory limit is skipped."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from image_factories import encode_dicom, encode_npy, encode_tiff, write_files
from PIL import Image
from pydicom.uid import RLELossless

import warplab
from warplab.core.errors import WarplabError
from warplab.data.decode import ImageDecodeError, Preprocessing, decode_image, formats

LIMITED_CLI = Path(__file__).parents[1] / "programs" / "cli_with_memory_limit.py"
READABLE_PATHS = [f"{label}/{index}.png" for label in ("cat", "dog") for index in range(6)]


@pytest.mark.parametrize("file_count", [1, 6])
@pytest.mark.parametrize("labels_from", ["directories", "source table", "data.labels", "sidecar"])
def test_unreadable_class_error_names_class(write_images, labels_from, file_count):
    unreadable = [f"owl/{index}.png" for index in range(file_count)]
    source = write_files(write_images(*READABLE_PATHS), dict.fromkeys(unreadable, b"damaged"))
    rows = "\n".join(["path,label", *(f"{p},{p[:3]}s" for p in READABLE_PATHS + unreadable)])
    labels = None
    if labels_from == "source table":
        (source := source / "table.csv").write_text(rows)
    elif labels_from == "data.labels":
        (labels := Path("labels.csv")).write_text(rows)
    elif labels_from == "sidecar":
        (source / "metadata.csv").write_text(rows)
    with pytest.raises(WarplabError, match=r"1: 'owls?', such as owl/0.png"):
        warplab.prepare(source, "data", labels=labels)
    assert not Path("data").exists()


@pytest.mark.parametrize("table_name", ["table.csv", "metadata.csv"])
def test_class_with_only_missing_files_is_an_error(write_images, table_name):
    rows = [f"{path},{path[:3]}" for path in [*READABLE_PATHS, "owl/0.png"]]
    source = write_files(
        write_images(*READABLE_PATHS), {table_name: "\n".join(["path,label", *rows])}
    )
    with pytest.raises(WarplabError, match="'owl'"):
        warplab.prepare(source / table_name if table_name == "table.csv" else source, "data")


def test_class_with_only_readable_test_images_is_an_error(write_images):
    source = write_images(
        *(f"train/{path}" for path in READABLE_PATHS), "test/owl/0.png", "test/cat/0.png"
    )
    with pytest.raises(WarplabError, match=r"'owl', such as train/owl/0.png"):
        warplab.prepare(write_files(source, {"train/owl/0.png": b""}), "data")


def test_unreadable_image_is_skipped_if_its_class_remains(write_images):
    source = write_files(write_images(*READABLE_PATHS), {"cat/damaged.png": b"", "owl/0.png": b""})
    Path("labels.csv").write_text("path,label\nowl/0.png,dog\n")
    dataset = warplab.prepare(source, "data", labels="labels.csv")
    assert dataset.classes == ["cat", "dog"]
    assert [(entry.path, entry.reason) for entry in dataset.info.skipped] == [
        (path, "the file is empty") for path in ("cat/damaged.png", "owl/0.png")
    ]


@pytest.mark.parametrize("command", ["prepare", "embed", "predict"])
def test_memory_error_stops_command(
    write_images, monkeypatch, command, pretrained, shapes, make_config
):
    source, convert_pil_image = write_images(*READABLE_PATHS), formats._convert_pil_image
    Image.new("RGB", (40, 40)).save(source / "dog/large.png")
    if command == "predict":
        warplab.transfer(pretrained.folder, shapes.folder, "classifier", make_config())

    def convert_or_raise_memory_error(image):
        if image.width == 40:
            raise MemoryError
        return convert_pil_image(image)

    monkeypatch.setattr(formats, "_convert_pil_image", convert_or_raise_memory_error)
    arguments = {
        "prepare": (source, "output"),
        "embed": (pretrained.folder, source, "output.npy"),
        "predict": ("classifier", source, "output.csv"),
    }
    with pytest.raises(WarplabError, match=r"Out of memory while decoding dog/large\.png"):
        getattr(warplab, command)(*arguments[command])
    assert not list(Path().glob("output*"))


def encode_large_image(format_name):
    pixels = np.zeros((4000, 4000, 3), np.uint8)
    if format_name == "DICOM":
        return encode_dicom(pixels, "RGB", compression=RLELossless)
    if format_name == "TIFF":
        return encode_tiff(pixels, compression="zlib")
    Image.fromarray(pixels).save(file := io.BytesIO(), format_name, progressive=True, method=0)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "WEBP", "JPEG2000", "TIFF", "DICOM"])
def test_prepare_fails_under_memory_limit(write_images, format_name):
    source = write_files(
        write_images(*READABLE_PATHS), {"dog/large.png": encode_large_image(format_name)}
    )
    command = [sys.executable, LIMITED_CLI, "prepare", source, "--out", "data"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1 and "error: Out of memory" in process.stderr
    assert "LOKY_MAX_CPU_COUNT" in process.stderr and not Path("data").exists()


def test_truncated_array_with_huge_header_is_unreadable():
    content = encode_npy(np.zeros((8, 8), np.uint8)).replace(
        b"8), }" + b" " * 14, b"800000000000000), }"
    )
    with pytest.raises(ImageDecodeError, match="truncated"):
        decode_image(content, Preprocessing(16, 1))
