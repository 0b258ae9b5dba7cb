"""Provenance of a run: git commit, code hash, container image and package versions."""

import os
import platform
import subprocess
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warplab.core import VERSION
from warplab.core.hashing import hash_file, hash_json

PACKAGE = Path(__file__).parents[1]


def describe_environment() -> dict[str, Any]:
    changes = _run_git("status", "--porcelain", "--untracked-files=no", "--", ":!*dvc.lock")
    return {
        "git": {"commit": _run_git("rev-parse", "HEAD"), "dirty": bool(changes)},
        "code": hash_source_code(),
        "container": os.environ.get("WARPLAB_IMAGE_ID"),
        "versions": {
            "warplab": VERSION,
            "python": platform.python_version(),
            **{name: version(name) for name in ("torch", "numpy", "timm") if find_spec(name)},
        },
    }


@cache
def hash_source_code() -> str:
    """Return the hash of warplab's source. It invalidates no run, only cached pt2 programs."""
    return hash_json([hash_file(file) for file in sorted(PACKAGE.rglob("*.py"))])


def _run_git(*arguments: str) -> str | None:
    try:
        process = subprocess.run(["git", *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return process.stdout.strip()
