"""Fixtures for the tests of `suggest`, `audit` and `similar`."""

import shutil

import numpy as np
import pytest
import torch

import warplab


@pytest.fixture
def unlabeled_dataset(shapes_directory):
    """Copy the shapes to images/unlabeled, and return them prepared in data/, without labels."""
    shutil.copytree(shapes_directory, "images/unlabeled")
    return warplab.prepare("images", "data")


@pytest.fixture
def create_clusters():
    """Return a function from cluster sizes to N×300 Gaussian features and N cluster indices."""

    def create_features(sizes):
        labels = np.repeat(np.arange(len(sizes)), sizes)
        rng = np.random.default_rng(0)
        features = rng.normal(size=(len(sizes), 300))[labels] + rng.normal(size=(len(labels), 300))
        return torch.from_numpy(features).float(), labels

    return create_features
