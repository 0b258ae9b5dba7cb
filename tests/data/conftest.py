"""Fixtures that write small sources and prepare them."""

import json
from itertools import count

import numpy as np
import pytest
from PIL import Image

from warplab.api.data import prepare
from warplab.core.config.data import SPLITS
from warplab.core.config.loading import load_config


@pytest.fixture
def create_noise():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.integers(0, 256, shape, np.uint8)


@pytest.fixture
def write_images(tmp_path, create_noise):
    """Return a function that writes a distinct 16×16 PNG at each name and returns the directory."""

    def write_pngs(*names):
        for name in names:
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(create_noise(16, 16, 3)).save(tmp_path / "source" / name, "PNG")
        return tmp_path / "source"

    return write_pngs


@pytest.fixture
def run_prepare(tmp_path):
    """Return a function that prepares a source into a new directory; keywords set `data.*`."""
    numbers = count()
    return lambda source, **data: prepare(
        source, tmp_path / f"out{next(numbers)}", load_config({"data": data})
    )


@pytest.fixture
def get_assignments(run_prepare):
    """Return a function that maps each path to its split and class; fractions default to 0."""

    def get_assignments(source, **settings):
        data = run_prepare(source, **{"val_fraction": 0, "test_fraction": 0} | settings)
        assignments = {}
        for split in filter(data.info.counts.get, SPLITS):
            paths = json.loads((data.folder / split / "paths.json").read_text())
            for path, label in zip(paths, getattr(data, split).labels, strict=True):
                assignments[path] = split, data.classes[label] if label >= 0 else None
        return assignments

    return get_assignments
