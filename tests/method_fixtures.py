"""Inputs that the tests of several pretraining methods share."""

import torch

from warplab.training.task import Batch

ALL_TARGET_SETTINGS = {
    "flip": True, "aspect": 0.3, "shear": 20, "brightness": 0.3, "contrast": 0.3,
    "saturation": 0.5, "hue": 0.2, "edges": "free", "angle": "circular",
}  # fmt: skip


def get_first_batch(data, count=4, progress=0.0):
    index = torch.arange(count)
    return Batch(
        torch.from_numpy(data.train.get_images(index.numpy())), index, index, torch.tensor(progress)
    )
