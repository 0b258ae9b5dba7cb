"""TIFF, DICOM, HEIC and 16-bit PNG files decode to the pixels that were encoded."""

import io
import struct
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from image_factories import create_scene, encode_dicom, encode_image, encode_tiff
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from pydicom import Dataset
from pydicom.uid import RLELossless

from warplab.data.decode import ImageDecodeError, Preprocessing, decode_image, formats

RGB, GRAY, MULTIBAND = create_scene(), create_scene(bands=1)[..., 0], create_scene(bands=13)
MINISBLACK = {"photometric": "minisblack"}


def decode_pixels(file, channels=3, intensity=None, pages="auto"):
    return decode_image(file, Preprocessing(16, channels, intensity, pages=pages)).squeeze()


def to_12_bit(pixels):
    """Map uint8 `pixels` to uint16 values in `RANGE_12_BIT`, as from a 12-bit sensor."""
    return pixels.astype("u2") * 12 + 100


RANGE_12_BIT = (100, 100 + 12 * 255)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "packbits", "zstd", "lzma"])
@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16)}, {"bigtiff": True}, {"byteorder": ">"}])
def test_tiff_decodes_with_any_layout_and_compression(compression, layout):
    options = {"compression": compression, **layout}
    for pixels, photometric in ((RGB, "rgb"), (RGB, "minisblack"), (MULTIBAND, "minisblack")):
        for values, planar_config in ((pixels, "contig"), (pixels.transpose(2, 0, 1), "separate")):
            file = encode_tiff(
                to_12_bit(values), photometric=photometric, planarconfig=planar_config, **options
            )
            assert np.array_equal(decode_pixels(file, pixels.shape[2], RANGE_12_BIT), pixels)


@pytest.mark.parametrize("dtype", ["i2", "u4", "i4", "i8", "f2", "f4", "f8"])
def test_tiff_decodes_with_any_dtype(dtype):
    low = 7 if dtype == "u4" else -100
    file = encode_tiff((RGB.astype(int) * 2 + low).astype(dtype), photometric="rgb")
    assert np.array_equal(decode_pixels(file, 3, (low, low + 510)), RGB)


def test_16_bit_rgb_png_and_jpeg_2000_are_decoded():
    for file in (imagecodecs.png_encode(to_12_bit(RGB)), imagecodecs.jpeg2k_encode(to_12_bit(RGB))):
        assert np.array_equal(decode_pixels(file, 3, RANGE_12_BIT), RGB)
    assert np.array_equal(decode_pixels(encode_image(RGB, "JPEG2000")), RGB)


def test_float_tiff_is_normalized_at_any_scale():
    for max_value in (1, 1.6, 5, 255, 1e4):
        assert (
            np.abs(decode_pixels(encode_tiff(GRAY * (max_value / 255)), 1).astype(int) - GRAY).max()
            <= 1
        )


def test_tiff_mask_page_and_invalid_nodata_tag_are_ignored():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(GRAY, metadata=None, extratags=[(42113, "s", 0, "-1.#IND", True)])
        writer.write(GRAY > 9, subfiletype=4, photometric="mask", metadata=None)
    assert np.array_equal(decode_pixels(file.getvalue(), 1), GRAY)


def test_nodata_values_are_ignored_when_pages_are_merged():
    stack = np.stack([GRAY, np.where(GRAY < 99, 9999, GRAY.astype("u2"))])
    file = encode_tiff(stack, **MINISBLACK, extratags=[(42113, "s", 0, "9999", True)])
    assert np.array_equal(decode_pixels(file, 1, (0, 255), "max"), GRAY)


def test_tiff_buffer_is_released_without_garbage_collection():
    file = encode_tiff(RGB)
    before = sys.getrefcount(file)
    decode_pixels(file)
    assert sys.getrefcount(file) == before


def test_pixels_matching_canon_signature_are_not_detected_as_raw():
    pixels = GRAY.copy()
    pixels[0, :2] = list(b"CR")
    file = bytearray(encode_tiff(pixels, metadata=None))
    ifd = file[8 : 8 + 2 + 12 * file[8] + 4]
    file[4:10] = struct.pack("<I", len(file)) + b"CR"  # as if pixel data preceded the IFD
    assert np.array_equal(decode_pixels(bytes(file + ifd), 1), pixels)


def test_small_differences_between_large_values_are_preserved():
    assert np.array_equal(decode_pixels(encode_tiff(GRAY + 1e10), 1, (1e10, 1e10 + 255)), GRAY)


def test_int8_and_4_bit_tiffs_are_scaled_to_uint8():
    assert np.array_equal(
        decode_pixels(encode_tiff((GRAY.astype(int) - 128).astype("i1")), 1), GRAY
    )
    assert np.array_equal(
        decode_pixels(encode_tiff(GRAY >> 4, bitspersample=4), 1), (GRAY >> 4) * 17
    )


def test_miniswhite_tiff_is_inverted():
    miniswhite = {"photometric": "miniswhite"}
    for values in (255 - GRAY, 65535 - GRAY.astype("u2") * 257, 1 - GRAY / 255):
        assert np.array_equal(decode_pixels(encode_tiff(values, **miniswhite), 1), GRAY)
    assert np.array_equal(
        decode_pixels(encode_tiff(GRAY < 128, **miniswhite), 1), (GRAY >= 128) * 255
    )


def test_tiff_color_models_convert_to_rgb():
    rgb_image = Image.fromarray(RGB)
    for image, options in (
        (rgb_image.quantize(), {}),
        (rgb_image.convert("CMYK"), {"compression": "tiff_lzw"}),
        (rgb_image.convert("CMYK"), {"compression": "jpeg", "quality": 100}),
        (rgb_image.convert("YCbCr"), {"compression": "jpeg", "quality": 100}),
        (rgb_image.convert("1"), {"compression": "group4"}),
    ):
        decoded = decode_pixels(encode_image(image, "TIFF", **options)).astype(int)
        assert np.abs(decoded - np.asarray(image.convert("RGB"))).mean() < 4, image.mode


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow_exif_transpose(orientation):
    (exif := Image.Exif())[formats.ORIENTATION] = orientation
    png = encode_image(RGB, "PNG", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(png))))
    assert np.array_equal(decode_pixels(png), upright)
    assert np.array_equal(
        decode_pixels(encode_tiff(RGB, extratags=[(274, "H", 1, orientation, True)])), upright
    )


@pytest.mark.parametrize("tiff_variant", ["imagej", "ome"])
def test_tiff_channel_axis_is_read_as_bands(tiff_variant):
    for pixels in (RGB, MULTIBAND[..., :2], MULTIBAND[..., :5]):
        planes = to_12_bit(pixels).transpose(2, 0, 1)
        file = encode_tiff(
            planes, metadata={"axes": "CYX"}, photometric="minisblack", **{tiff_variant: True}
        )
        assert np.array_equal(decode_pixels(file, len(planes), RANGE_12_BIT), pixels)


def test_channels_last_array_saved_as_tiff_is_read_as_bands():
    for pixels in (create_scene(bands=6), MULTIBAND, create_scene(bands=20)):
        assert np.array_equal(decode_pixels(encode_tiff(pixels), pixels.shape[2]), pixels)


def test_multipage_file_requires_pages_setting():
    planes = MULTIBAND[..., :5].transpose(2, 0, 1)
    first, *rest = map(Image.fromarray, planes)
    with tifffile.TiffWriter(appended := io.BytesIO()) as writer:
        for plane in planes:
            writer.write(plane)
    files = {
        "channels, depth or time": encode_image(first, "TIFF", save_all=True, append_images=rest),
        "5 pages": appended.getvalue(),
        "planes in depth": encode_tiff(planes, imagej=True, metadata={"axes": "ZYX"}),
        "frames in time": encode_tiff(planes, ome=True, metadata={"axes": "TYX"}),
        "5 frames": encode_dicom(np.ascontiguousarray(planes)),
    }
    expected_by_mode = {"first": planes[0], "middle": planes[2], "max": planes.max(0)}
    for reason, file in files.items():
        with pytest.raises(ImageDecodeError, match=f"{reason}.*data.pages"):
            decode_pixels(file, 1)
        for mode, pixels in (expected_by_mode | {"mean": planes.mean(0).round()}).items():
            assert np.array_equal(decode_pixels(file, 1, pages=mode), pixels)
        assert np.array_equal(decode_pixels(file, 5, pages="bands"), MULTIBAND[..., :5])


def test_overviews_and_thumbnails_are_not_counted_as_pages():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RGB[::4, ::4], metadata=None)
        writer.write(RGB, metadata=None)
        writer.write(RGB[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(decode_pixels(file.getvalue()), RGB)


def test_ome_external_file_reference_is_ignored(tmp_path):
    (tmp_path / "other.tif").write_bytes(encode_tiff(255 - GRAY))
    xml = (
        '<?xml version="1.0"?><OME UUID="urn:uuid:1"><Image ID="0"><Pixels DimensionOrder="XYCZT" '
        'Type="uint8" SizeX="16" SizeY="16" SizeC="1" SizeZ="1" SizeT="1"><TiffData>'
        f'<UUID FileName="{tmp_path}/other.tif">urn:uuid:2</UUID></TiffData></Pixels></Image></OME>'
    )
    assert np.array_equal(decode_pixels(encode_tiff(GRAY, description=xml, metadata=None), 1), GRAY)


def test_transparency_becomes_white_at_any_bit_depth():
    alpha = np.repeat(np.uint8([0, 255]), 128).reshape(16, 16, 1)
    expected, four_bands = np.where(alpha, RGB, 255), np.dstack([RGB, alpha])
    for file in (
        imagecodecs.png_encode(four_bands.astype("u2") * 257),
        encode_tiff(four_bands, photometric="rgb", extrasamples=["unassalpha"]),
        encode_tiff(four_bands.astype("u2") * 257, photometric="rgb", extrasamples=["unassalpha"]),
        encode_tiff(four_bands * (alpha > 0), photometric="rgb", extrasamples=["assocalpha"]),
        four_bands,
        four_bands / 255,
    ):
        assert np.array_equal(decode_pixels(file), expected)
    assert (
        decode_pixels(imagecodecs.png_encode(np.dstack([to_12_bit(RGB), 0 * to_12_bit(GRAY)])))
        == 255
    ).all()


def test_fourth_data_band_is_not_alpha_composited():
    four_bands = np.dstack([RGB, create_scene(1, 1) // 2])
    for image in (
        four_bands,
        encode_tiff(four_bands, photometric="rgb", extrasamples=["unassalpha"]),
    ):
        assert np.array_equal(decode_pixels(image), RGB)
        assert np.array_equal(decode_pixels(image, 4), four_bands)


def test_large_png_metadata_does_not_prevent_decoding():
    (info := PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    assert np.array_equal(decode_pixels(encode_image(RGB, "PNG", pnginfo=info)), RGB)
    assert np.array_equal(
        decode_pixels(encode_image(RGB, "PNG", icc_profile=bytes(1_500_000))), RGB
    )


def test_orientation_is_applied_despite_malformed_exif_tag():
    # XResolution (0x11A) is malformed: ASCII instead of RATIONAL.
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"96")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    file = encode_image(np.rot90(RGB), "JPEG", exif=exif, quality=100, subsampling=0)
    assert np.abs(decode_pixels(file).astype(int) - RGB).max() < 6


def test_dicom_is_rescaled_and_inverted():
    hounsfield_units, rescale, shared_groups = GRAY.astype("i2") * 8 - 1000, Dataset(), Dataset()
    rescale.RescaleIntercept, shared_groups.PixelValueTransformationSequence = -1024, [rescale]
    for file in (
        encode_dicom(hounsfield_units),
        encode_dicom(hounsfield_units, compression=RLELossless),
        encode_dicom(GRAY.astype("u2") * 4 + 12, bits=12, RescaleSlope=2, RescaleIntercept=-1024),
        encode_dicom(hounsfield_units, RescaleSlope=None, RescaleIntercept=None),
        encode_dicom(hounsfield_units + 1024, SharedFunctionalGroupsSequence=[shared_groups]),
        encode_dicom(-1 - hounsfield_units, "MONOCHROME1"),
    ):
        assert np.array_equal(decode_pixels(file, 1, (-1000, 1040)), GRAY)
    assert np.array_equal(
        decode_pixels(encode_dicom(4095 - to_12_bit(GRAY), "MONOCHROME1", 12), 1, RANGE_12_BIT),
        GRAY,
    )


def test_rgb_dicom_is_decoded():
    assert np.array_equal(decode_pixels(encode_dicom(RGB, "RGB")), RGB)


def test_radiographs_of_different_bit_depths_share_one_scale():
    for bits in (10, 12, 16):
        file = encode_dicom(GRAY.astype("u2") << (bits - 8), bits=bits, Modality="DX")
        assert np.array_equal(decode_pixels(file, 1, (0, 255 * 256)), GRAY)


def test_heic_orientation_is_applied():
    pillow_heif.register_heif_opener()
    pixels = np.asarray(Image.fromarray(RGB[:4, :4]).resize((64, 64)))
    (exif := Image.Exif())[formats.ORIENTATION] = 6
    (rotated := Image.fromarray(np.rot90(pixels))).info["exif"] = exif.tobytes()
    for image in (pixels, rotated):
        assert (
            np.abs(
                decode_pixels(encode_image(image, "HEIF", quality=95)).astype(int)
                - decode_pixels(pixels)
            ).mean()
            < 3
        )


def test_missing_heic_dependency_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageDecodeError, match=r"warplab\[heic\]"):
        decode_pixels(b"\0\0\0\x18ftypheic" + bytes(100))


def test_truncated_tiff_and_dicom_are_rejected():
    multiband_file = encode_tiff(MULTIBAND, **MINISBLACK, planarconfig="contig")
    for file, channels in (
        (multiband_file[:-150], 13),
        (multiband_file[:20], 3),
        (encode_tiff(RGB, compression="lzw")[:-150], 3),
        (encode_dicom(GRAY)[:-150], 3),
        (encode_dicom(GRAY)[:140], 3),
    ):
        with pytest.raises(ImageDecodeError):
            decode_pixels(file, channels)


def test_oversized_tiff_is_rejected():
    oversized = bytearray(encode_tiff(GRAY, compression="zlib", metadata=None))
    with tifffile.TiffFile(io.BytesIO(oversized)) as file:
        for name in ("ImageWidth", "ImageLength"):
            struct.pack_into("<I", oversized, file.pages[0].tags[name].valueoffset, 20_000)
    with pytest.raises(ImageDecodeError, match="256,000,000 pixels"):
        decode_pixels(bytes(oversized))


def test_camera_raw_file_is_rejected():
    with pytest.raises(ImageDecodeError, match="raw"):
        decode_pixels(encode_tiff(RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0), True)]))


def test_corrupt_heic_is_reported_as_unknown_format():
    with pytest.raises(ImageDecodeError, match="known format"):
        decode_pixels(b"\0\0\0\x18ftypheic" + bytes(100))
