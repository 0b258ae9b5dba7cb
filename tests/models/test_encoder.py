import numpy as np
import pytest
import torch

import warplab


def test_embedding_is_independent_of_input_type_and_layout(pretrained, shapes):
    encoder, images = warplab.load(pretrained.folder), shapes.val.get_images()
    expected, channels_first = encoder.embed(images), torch.from_numpy(images).permute(0, 3, 1, 2)
    for batch in (
        torch.from_numpy(images),
        channels_first,
        channels_first / 255,
        channels_first.numpy(),
        list(channels_first),
    ):
        np.testing.assert_allclose(encoder.embed(batch), expected, atol=1e-5)
    for image in (images[0], torch.from_numpy(images[0]), [channels_first[0]]):
        np.testing.assert_allclose(encoder.embed(image), expected[:1], atol=1e-5, strict=True)
    grayscale = images[:4, :, :, 0]
    np.testing.assert_allclose(encoder.embed(grayscale[0]), encoder.embed(grayscale)[:1], atol=1e-5)


def test_unreadable_file_error_names_the_path(pretrained, shapes_directory):
    with pytest.raises(warplab.WarplabError, match=r"Cannot read gone\.png: No such file"):
        warplab.load(pretrained.folder).embed([shapes_directory / "box/0.png", "gone.png"])
