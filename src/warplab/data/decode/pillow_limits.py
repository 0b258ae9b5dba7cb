"""Raise Pillow's size limits, which are process-wide, only while an image is being decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from types import ModuleType

from PIL import Image, PngImagePlugin

from .types import MAX_PIXELS

# Pillow's defaults reject valid photos, and PNGs with over 1 MiB of XMP or ICC metadata.
REQUIRED_LIMITS = {
    (Image, "MAX_IMAGE_PIXELS"): MAX_PIXELS,
    (PngImagePlugin, "MAX_TEXT_CHUNK"): 64 * 2**20,
}

_lock = Lock()
_active_count = 0
_original_limits: dict[tuple[ModuleType, str], int] = {}


@contextmanager
def raise_pillow_limits() -> Iterator[None]:
    """Apply REQUIRED_LIMITS until the last of all nested and concurrent blocks ends.

    A limit that is already higher or disabled is kept, as is one that the application sets while a
    block runs.
    """
    global _active_count
    with _lock:
        _active_count += 1
        for key, required in REQUIRED_LIMITS.items():
            if (current := getattr(*key)) is not None and current < required:
                _original_limits[key] = current
                setattr(*key, required)
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            while _original_limits and not _active_count:
                key, original = _original_limits.popitem()
                if getattr(*key) == REQUIRED_LIMITS[key]:
                    setattr(*key, original)
