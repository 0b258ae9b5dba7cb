"""Run the command line with 20 MB of free address space, after importing the codecs."""

import importlib
import resource

import imagecodecs
import psutil
from PIL import Image

import warplab.cli

for module_name in ("pydicom", "tifffile", "warplab.api.data"):
    importlib.import_module(module_name)
Image.init()
for codec_name in ("jpeg2k_decode", "zlib_decode"):
    getattr(imagecodecs, codec_name)  # imagecodecs loads a codec on first access
limit = psutil.Process().memory_info().vms + 20 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
warplab.cli.main()
