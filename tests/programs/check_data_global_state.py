"""Fail if importing warplab or preparing the table sys.argv[1] in threads changes global state."""

import csv
import gc
import importlib
import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, PngImagePlugin

# Importing a library may register plugins and warning filters, which is not warplab's doing.
for module_name in (
    "imagecodecs",
    "pillow_heif",
    "ruamel.yaml",
    "scipy.sparse.csgraph",
    "tifffile",
):
    importlib.import_module(module_name)
Image.init()


def get_global_state():
    tifffile_logger = logging.getLogger("tifffile")
    return {
        "pillow_limits": (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK),
        "pillow_plugins": sorted(Image.OPEN),
        "csv_field_limit": csv.field_size_limit(),
        "gc_threshold": gc.get_threshold(),
        "tifffile_logger": (tifffile_logger.level, list(tifffile_logger.filters)),
        "warning_filters": list(warnings.filters),
    }


expected = get_global_state()
prepare = importlib.import_module("warplab").prepare
assert get_global_state() == expected, (get_global_state(), expected)
with ThreadPoolExecutor(4) as pool:
    for data in pool.map(lambda index: prepare(sys.argv[1], f"out{index}"), range(8)):
        assert not data.info.skipped, data.info.skipped
assert get_global_state() == expected, (get_global_state(), expected)
