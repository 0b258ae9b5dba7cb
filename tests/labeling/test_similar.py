"""Similarity search."""

import numpy as np
import pytest
from typer.testing import CliRunner

import warplab
from warplab.cli import app
from warplab.core.errors import WarplabError


def test_similarity_is_cosine_of_mean_centered_features(shapes, shapes_directory, pretrained):
    features = warplab.load(pretrained.folder).embed(shapes.all_samples.get_images())
    features -= features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    paths = shapes.all_samples.get_paths()
    cosines = features @ features[paths.index("box/0.png")]
    for image in (shapes_directory / "box/0.png", "box/0.png"):
        matches = warplab.similar(pretrained.folder, image, shapes.folder, count=500)
        assert len(matches) == 120 and matches[0][1:] == ("box/0.png", "box", 1.0)
        expected = [cosines[paths.index(match.path)] for match in matches]
        np.testing.assert_allclose([match.similarity for match in matches], expected, atol=0.05)


def test_command_prints_similarity_path_and_label(shapes, pretrained):
    command = ["similar", str(pretrained.folder), "box/0.png", "--data", str(shapes.folder)]
    assert CliRunner().invoke(app, command).output.splitlines()[1] == "   1.000  box/0.png  box"


def test_unknown_query_image_is_rejected(shapes, pretrained):
    with pytest.raises(WarplabError, match="neither a file nor an image path in"):
        warplab.similar(pretrained.folder, "box/x.png", shapes.folder)
