"""Decoding common formats and in-memory images to network inputs."""

import json
import struct
import zlib
from dataclasses import asdict

import numpy as np
import pytest
from image_factories import encode_image
from PIL import Image

from warplab.data.decode import ImageDecodeError, Preprocessing, decode_image

RGB, GRAY = Preprocessing(16, 3), Preprocessing(16, 1)


def encode_png(width, height, bit_depth, rows):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bit_depth, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    encoded_chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(encoded_chunks)


@pytest.mark.parametrize("format_name", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_lossless_formats_decode_to_original_pixels(create_noise, format_name):
    pixels = create_noise(16, 16, 3)
    assert np.array_equal(
        decode_image(encode_image(pixels, format_name, lossless=True), RGB), pixels
    )


def test_path_bytes_and_unloaded_pil_image_decode_to_same_pixels(tmp_path, create_noise):
    file = tmp_path / "large.jpg"
    Image.fromarray(create_noise(200, 300, 3)).save(file)
    with Image.open(file) as opened:
        for image in (str(file), file.read_bytes(), opened):
            assert np.array_equal(decode_image(image, RGB), decode_image(file, RGB))
        assert opened.size == (300, 200)


def test_array_and_png_decode_to_same_pixels(create_noise):
    for pixels in (create_noise(20, 30, 3), create_noise(30, 20)):
        assert np.array_equal(
            decode_image(encode_image(pixels, "PNG"), RGB), decode_image(pixels, RGB)
        )


@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_orientation_is_applied_once(format_name):
    upright = np.zeros((16, 16, 3), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    encoded = encode_image(np.rot90(upright), format_name, exif=exif, lossless=True)
    assert np.abs(decode_image(encoded, RGB).astype(int) - upright).max() < 10


def test_default_preprocessing_crops_center_square():
    wide = np.zeros((32, 96), np.uint8)
    wide[:, 28:68] = 200
    assert (decode_image(wide, GRAY) == 200).all()


def create_palette_image():
    image = Image.new("P", (16, 16))
    image.putpalette([200, 10, 30])
    return image


def test_palette_converts_to_rgb():
    pixels = decode_image(encode_image(create_palette_image(), "GIF"), RGB)
    assert pixels[0, 0].tolist() == [200, 10, 30]


def test_transparency_becomes_white():
    file = encode_image(create_palette_image(), "PNG", transparency=0)
    assert (decode_image(file, RGB) == 255).all()
    for mode in ("RGBA", "LA"):
        assert (decode_image(encode_image(Image.new(mode, (16, 16)), "PNG"), RGB) == 255).all()


def test_high_bit_depth_values_are_scaled_by_stored_range(create_noise):
    pixels, preprocessing = create_noise(16, 16, 3), Preprocessing(16, 3, (1000, 1000 + 4 * 255))
    uint16_pixels = pixels.astype(np.uint16) * 4 + 1000
    assert np.array_equal(
        decode_image(encode_png(16, 16, 16, uint16_pixels.astype(">u2")), preprocessing), pixels
    )
    gray = uint16_pixels[..., 0]
    for image in (
        encode_image(gray, "PNG"),
        encode_image(gray, "TIFF"),
        encode_image(gray.astype("f4"), "TIFF"),
    ):
        assert np.array_equal(decode_image(image, preprocessing)[..., 2], pixels[..., 0])


def test_standard_value_ranges_need_no_stored_range(create_noise):
    pixels = create_noise(16, 16, 3)
    for values in (pixels / 255, pixels.astype(int), pixels.astype(np.uint16) * 257):
        assert np.array_equal(decode_image(values, RGB), pixels)


def test_decode_error_names_cause(tmp_path, create_noise):
    cases = [
        (b"", "empty"),
        (b"<html>", "known format"),
        (encode_image(create_noise(64, 64, 3), "JPEG")[:900], "truncated"),
        (encode_image(create_noise(64, 64, 3), "PNG")[:900], "truncated"),
        (encode_png(30_000, 30_000, 8, []), "256,000,000 pixels"),
        (tmp_path / "gone.png", "No such file"),
        (create_noise(8, 8, 7), "7 bands instead of 3"),
        (np.full((8, 8), np.nan), "no finite value"),
    ]
    for image, reason in cases:
        with pytest.raises(ImageDecodeError, match=reason):
            decode_image(image, RGB)


def test_preprocessing_round_trips_through_json():
    original = Preprocessing(32, 1, (291, 694))
    assert Preprocessing(**json.loads(json.dumps(asdict(original)))) == original


def test_public_format_samples_match_reference_images(public_data):
    def decode_sample(name):
        return decode_image(public_data / "image-formats" / name, Preprocessing(32, 3)).astype(int)

    suite = sorted((public_data / "image-formats" / "pngsuite").glob("basi*"))
    assert len(suite) == 15
    for file in suite:
        assert np.array_equal(
            decode_sample(file), decode_sample(file.with_name(file.name.replace("basi", "basn")))
        )
        assert decode_sample(file).std() > 20
    equivalent_pairs = [(f"exif/Landscape_{n}.jpg", "exif/Landscape_1.jpg") for n in (3, 6, 7)]
    equivalent_pairs += [("misc/pil_sample_cmyk.jpg", "misc/pil_sample_rgb.jpg")]
    equivalent_pairs += [
        (f"misc/{name}.webp", f"misc/{name}.png") for name in ("hopper", "transparent")
    ]
    for sample, reference in equivalent_pairs:
        assert np.abs(decode_sample(sample) - decode_sample(reference)).mean() < 8, sample
    assert np.ptp(decode_sample("misc/16bit.cropped.tif")) > 150


def test_low_contrast_image_is_not_rescaled_after_dtype_cast(create_noise):
    pixels = 40 + create_noise(16, 16, 3) // 8
    for values in (pixels / 255, pixels.astype(int)):
        assert np.array_equal(decode_image(values, RGB), pixels)
