"""Detect a file's format from its content and decode it with the matching library."""

import errno
import io
import math
import os
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from .arrays import (
    convert_array_to_raster,
    detect_allocation_failure,
    normalize_dtype,
)
from .dicom import is_dicom, read_dicom
from .pillow_limits import raise_pillow_limits
from .tiff import TIFF_SIGNATURES, read_tiff
from .types import (
    MAX_PIXELS,
    ImageDecodeError,
    Preprocessing,
    Raster,
    create_size_error,
    validate_image_size,
)

# An allowlist, since Pillow runs external programs for some other formats, such as EPS.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
HEADER_BYTES = 132  # enough to identify every supported format
JPEG_SIGNATURE, NPY_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\x93NUMPY", b"\x89PNG"
JPEG2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
GRAYSCALE_MODES = ("1", "L", "LA", "La", *HIGH_BIT_DEPTH_MODES)
ORIENTATION = 0x0112  # the EXIF tag
ORIENTATION_TRANSPOSES = dict(
    zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True)
)

ImageLike = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]


def load_raster(image: ImageLike | Raster, preprocessing: Preprocessing) -> Raster:
    """Decode `image`. A JPEG or HEIC may be downscaled toward `preprocessing.size`."""
    resolved = image if isinstance(image, Raster) else resolve_image(image)
    if isinstance(resolved, Raster):
        return resolved
    data = resolved if isinstance(resolved, bytes) else read_file(resolved)
    try:
        return _decode_bytes(data, preprocessing)
    except ImageDecodeError:
        raise
    except Exception as error:  # the libraries raise nearly every type on corrupt files
        raise _translate_error(error) from error


def resolve_image(image: ImageLike) -> str | bytes | Raster:
    """Return the path or content of a file that is still encoded, and otherwise a `Raster`."""
    try:
        if isinstance(image, np.ndarray):
            return convert_array_to_raster(image)
        if isinstance(image, Image.Image):
            if not (_is_unloaded_file(image) and image.tell() == 0):
                return _convert_pil_image(image)
            return os.fsdecode(image.filename)  # type: ignore[attr-defined]  # same pixels
        return image if isinstance(image, bytes) else str(os.fsdecode(image))
    except ImageDecodeError:
        raise
    except Exception as error:  # the libraries raise nearly every type on corrupt files
        raise _translate_error(error) from error


def read_file(path: str | os.PathLike[str], byte_count: int = -1) -> bytes:
    try:
        with io.FileIO(path) as file:
            return file.read(byte_count)
    except (OSError, ValueError) as error:
        raise _translate_error(error) from error


def is_heic(header: bytes) -> bool:
    return header[4:8] == b"ftyp" and header[8:12] in HEIC_BRANDS and b"avif" not in header[:64]


def is_scientific(header: bytes) -> bool:
    """Return whether the format may have bands or bit depth that Pillow cannot represent."""
    is_16_bit_png = header.startswith(PNG_SIGNATURE) and header[24:25] == b"\x10"
    return (
        is_16_bit_png
        or is_dicom(header)
        or header.startswith((*TIFF_SIGNATURES, *JPEG2000_SIGNATURES, NPY_SIGNATURE))
    )


def open_image(file: IO[bytes] | str, header: bytes) -> ImageFile.ImageFile:
    """Open an image lazily, detecting the format from its content rather than its name."""
    try:
        # libwebp allocates its buffers when the file is opened.
        with raise_pillow_limits(), detect_allocation_failure(4 * _count_webp_pixels(header)):
            image = _open_heic(file) if is_heic(header) else Image.open(file, formats=FORMATS)
    except Exception as error:
        raise _translate_error(error) from error
    try:
        validate_image_size(*image.size)
    except ImageDecodeError:
        image.close()
        raise
    return image


def _count_webp_pixels(header: bytes) -> int:
    """Return the pixel count in a WebP header; 0 for other formats or above MAX_PIXELS."""
    match header[8:16]:
        case b"WEBPVP8 ":
            sides = [int.from_bytes(header[i : i + 2], "little") & 0x3FFF for i in (26, 28)]
        case b"WEBPVP8L":
            sides = [(int.from_bytes(header[21:25], "little") >> n & 0x3FFF) + 1 for n in (0, 14)]
        case b"WEBPVP8X":
            sides = [int.from_bytes(header[i : i + 3], "little") + 1 for i in (24, 27)]
        case _:
            return 0
    return math.prod(sides) if math.prod(sides) <= MAX_PIXELS else 0


def _open_heic(file: IO[bytes] | str) -> ImageFile.ImageFile:
    """Open a HEIC file without registering pillow-heif's plugin for the whole process."""
    try:
        import pillow_heif
    except ImportError:
        raise ImageDecodeError(
            "HEIC needs an optional dependency; run `pip install 'warplab[heic]'`"
        ) from None
    try:
        image: ImageFile.ImageFile = pillow_heif.HeifImageFile(file)  # type: ignore[no-untyped-call]
    except SyntaxError as error:  # how a Pillow plugin rejects a file
        raise UnidentifiedImageError from error
    return image


def _translate_error(error: Exception) -> ImageDecodeError | MemoryError:
    """Convert a codec error. Out-of-memory stays a MemoryError, so that the file is not skipped."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return MemoryError(str(error))
    if isinstance(error, Image.DecompressionBombError):
        return create_size_error()
    if isinstance(error, UnidentifiedImageError):
        supported_formats = ", ".join((*FORMATS, "HEIC", "DICOM", "npy"))
        return ImageDecodeError(f"it is not an image in a known format ({supported_formats})")
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return ImageDecodeError(" ".join(reason.split()))


def _is_unloaded_file(image: Image.Image) -> bool:
    return isinstance(image, ImageFile.ImageFile) and bool(image.tile and image.filename)


def _decode_bytes(data: bytes, preprocessing: Preprocessing) -> Raster:
    if not data:
        raise ImageDecodeError("the file is empty")
    if is_dicom(data):  # checked first, since the preamble may be a TIFF header
        return read_dicom(data, preprocessing.pages)
    if data.startswith(NPY_SIGNATURE):
        return convert_array_to_raster(_read_npy(data))
    if data.startswith(TIFF_SIGNATURES) and (raster := read_tiff(data, preprocessing.pages)):
        return raster
    image = open_image(io.BytesIO(data), data)
    with detect_allocation_failure(math.prod(image.size) * len(image.getbands())):
        return _decode_opened_image(image, data, preprocessing)


def _read_npy(data: bytes) -> NDArray[Any]:
    """Load npy bytes, checking for truncation before NumPy allocates the size in the header."""
    file, npy_format = io.BytesIO(data), np.lib.format
    is_version_1 = npy_format.read_magic(file)[0] == 1
    read_header = (
        npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data):
        raise ImageDecodeError("the file is truncated")
    return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))


def _decode_opened_image(
    image: ImageFile.ImageFile, data: bytes, preprocessing: Preprocessing
) -> Raster:
    if image.format != "TIFF" and is_scientific(data) and image.mode in ("LA", "RGB", "RGBA"):
        import imagecodecs  # Pillow reduces color images to 8 bits

        is_png = image.format == "PNG"
        values = imagecodecs.png_decode(data) if is_png else imagecodecs.jpeg2k_decode(data)
        alpha: Any = ("certain" if is_png else "possible") if values.shape[2] in (2, 4) else None
        return Raster(normalize_dtype(values), alpha)
    if min(image.size) >= 4 * preprocessing.size and not preprocessing.crop:
        # In draft mode, libjpeg decodes at a reduced scale and libheif uses the embedded thumbnail.
        side = preprocessing.size if image.format == "HEIF" else 2 * preprocessing.size
        image.draft(None, (side, side))
    return _convert_pil_image(image)


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    image.load()  # a PNG's EXIF may follow its pixels, and a TIFF is reoriented on load
    transpose = None
    if not image.info.keys().isdisjoint(("exif", "xmp", "Raw profile type exif")):
        with suppress(Exception):  # corrupt metadata does not affect the pixels
            transpose = ORIENTATION_TRANSPOSES.get(image.getexif().get(ORIENTATION, 1))
    return image if transpose is None else image.transpose(transpose)


@raise_pillow_limits()  # loading checks them again
def _convert_pil_image(image: Image.Image) -> Raster:
    image = _apply_exif_orientation(image)
    if image.mode not in HIGH_BIT_DEPTH_MODES:
        mode = "L" if image.mode in GRAYSCALE_MODES else "RGB"
        mode += "A" if image.has_transparency_data else ""
        image = image if image.mode == mode else image.convert(mode)
    width, height = image.size
    if image.mode in ("L", "RGB") and width and height:  # faster than np.asarray
        shape = height, width, len(image.mode)
        return Raster(np.ndarray(shape, np.uint8, bytearray(image.tobytes())))
    values = normalize_dtype(np.asarray(image)).reshape(height, width, -1)
    return Raster(values, None if image.mode in HIGH_BIT_DEPTH_MODES else "certain")
