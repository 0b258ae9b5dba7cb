"""Python, MLflow, files and exports interpret array inputs consistently."""

import io

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from image_factories import create_scene, encode_npy, write_files
from mlflow.exceptions import MlflowException

import warplab
from warplab.core.errors import WarplabError
from warplab.integrations.mlflow import packaging


def load_pyfunc_model(run, directory):
    packaging.build_pyfunc_model(run.folder, warplab.load(run.folder), directory / "packaged")
    return mlflow.pyfunc.load_model(str(directory / "packaged"))


def test_array_inputs_are_interpreted_identically_by_all_interfaces(pretrained, tmp_path):
    model, server = warplab.load(pretrained.folder), load_pyfunc_model(pretrained, tmp_path)

    def embed_through_file(values):
        write_files(tmp_path, {"input.npy": encode_npy(values)})
        return np.load(warplab.embed(pretrained.folder, "input.npy", "output.npy").out)

    pixels = np.stack(
        [create_scene(0), create_scene(1), create_scene(2) // 200, create_scene(3)]
    )  # one is nearly black
    out_of_range = np.where(pixels == 255, 1.2, np.where(pixels == 0, -0.1, pixels / 255))
    expected = model.embed(pixels)
    for embed in (model.embed, server.predict, embed_through_file):
        for equivalent in (
            pixels / 255,
            out_of_range,
            pixels.astype(int),
            pixels.transpose(0, 3, 1, 2),
        ):
            assert np.allclose(embed(equivalent), expected, atol=1e-4)
        assert np.allclose(embed(pixels[0]), expected[:1], atol=1e-4)
        assert [len(embed(pixels[:n, ..., 0])) for n in (1, 2, 4)] == [1, 2, 4]
        for ambiguous in (
            pixels[:3, ..., 0],
            pixels.astype("f4"),
            pixels / 255 - 0.5,
            pixels * np.uint16(16),
        ):
            with pytest.raises((WarplabError, MlflowException), match=r"three grey|; scale them"):
                embed(ambiguous)


def test_networks_reject_inputs_other_than_uint8_nhwc(pretrained, tmp_path):
    model, floats = warplab.load(pretrained.folder), torch.rand(2, 16, 16, 3)
    for invalid in (floats, [create_scene()], torch.zeros(2, 3, 16, 16, dtype=torch.uint8)):
        with pytest.raises(WarplabError, match="uint8 N×H×W×3"):
            model(invalid)
    warplab.export(pretrained.folder, tmp_path / "model.pt2")
    exported = torch.export.load(io.BytesIO((tmp_path / "model.pt2").read_bytes())).module()
    with pytest.raises((RuntimeError, AssertionError), match="dtype"):
        exported(floats)
