"""Run the code of an earlier release, from the git history."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest


def extract_release(commit, directory):
    """Extract `commit` into `directory`, and return the environment that imports its warplab."""
    repository = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", commit], cwd=repository, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the git history here does not reach {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    return os.environ | {"PYTHONPATH": str(directory / "src")}
