"""The lower bounds of the dependencies. `.ci/lowest` runs the tests on exactly those versions."""

import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
BOUNDS = {
    requirement.name: requirement.specifier
    for requirement in map(Requirement, PROJECT["dependencies"] + EXTRAS["onnx"] + EXTRAS["team"])
}


def test_every_dependency_has_a_lower_bound():
    assert not [name for name, bound in BOUNDS.items() if "0.0.1" in bound]


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("docker", "7.1.0"),  # ignores the Docker CLI's context
        ("huggingface-hub", "1.1.0"),  # does not export RepoFile
        ("matplotlib", "3.9.0"),  # omits labels that start with _ from a legend
        ("onnxscript", "0.7.0"),  # exports an antialiased resize with different outputs
        ("pillow", "11.0.0"),  # has no AVIF support
        ("sqlalchemy", "2.0.30"),  # does not decode %-escapes in a SQLite path
    ],
)
def test_incompatible_version_is_excluded(name, version):
    assert version not in BOUNDS[name]


@pytest.mark.parametrize(
    "name",
    [
        "convnext_atto",
        "mobilenetv3_small_050",
        "resnet10t",
        "swin_tiny_patch4_window7_224",
        "vit_tiny_patch16_224",
    ],
)
def test_timm_returns_intermediate_feature_maps(name):
    import timm

    with torch.no_grad():
        feature_maps = timm.create_model(name).forward_intermediates(
            torch.zeros(1, 3, 224, 224), indices=2, intermediates_only=True
        )
    assert [feature_map.ndim for feature_map in feature_maps] == [4, 4]
