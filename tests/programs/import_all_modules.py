"""Import every warplab module, and print as JSON the global state that each one changed.

The third-party modules that warplab imports are imported first, as they have their own effects.
"""

import ast
import json
import logging
import os
import signal
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageFile, PngImagePlugin

PACKAGE_ROOT = Path(find_spec("warplab").origin).parent
LIBRARY_LOGGERS = ("mlflow", "optuna", "huggingface_hub", "tifffile", "torch")


def import_dependencies(path):
    """Run the top-level imports of the file `path`, except those of warplab."""
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module]
        else:
            continue
        if not any(name.startswith("warplab") for name in names):
            exec(ast.unparse(node), {})


def read_global_state():
    root = logging.getLogger()
    return {
        "environment": dict(os.environ),
        "log record factory": logging.getLogRecordFactory(),
        "root logger": (root.level, [*root.handlers], [*root.filters]),
        "library log levels": [logging.getLogger(name).level for name in LIBRARY_LOGGERS],
        "warnings filters": [*warnings.filters],
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "standard streams": (sys.stdout, sys.stderr),
        "Pillow limits": (
            Image.MAX_IMAGE_PIXELS,
            ImageFile.LOAD_TRUNCATED_IMAGES,
            PngImagePlugin.MAX_TEXT_CHUNK,
            PngImagePlugin.MAX_TEXT_MEMORY,
        ),
    }


paths = sorted(PACKAGE_ROOT.rglob("*.py"))
for path in paths:
    import_dependencies(path)
assert "warplab" not in sys.modules

changes = {}
for path in paths:
    parts = path.relative_to(PACKAGE_ROOT.parent).with_suffix("").parts
    module_name = ".".join(parts).removesuffix(".__init__")
    before = read_global_state()
    import_module(module_name)
    changes[module_name] = [
        key for key, value in read_global_state().items() if value != before[key]
    ]
print(json.dumps(changes))
