"""The inference loop's batching, precision and gradient mode."""

import numpy as np
import pytest
import torch

from warplab.data.samples import Samples
from warplab.models.inference import Precision, run_inference

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(256, size=(5, 4, 4, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "images",
    [IMAGES, list(IMAGES), Samples((IMAGES,), np.arange(5), np.zeros(5, np.int64))],
    ids=["array", "list", "samples"],
)
def test_every_input_type_gives_the_same_batches(images):
    batches = list(run_inference(torch.clone, images, batch_size=2, device=CPU))
    assert [len(batch) for batch in batches] == [2, 2, 1]
    assert np.array_equal(torch.cat(batches).numpy(), IMAGES)


@pytest.mark.parametrize("precision", Precision)
def test_precision_and_gradient_mode_apply_only_inside_forward(precision):
    layer = torch.nn.Linear(3, 2)
    outputs = run_inference(
        lambda batch: layer(batch.float()), IMAGES, batch_size=2, device=CPU, precision=precision
    )
    output = next(outputs)
    assert output.dtype == (torch.bfloat16 if precision is Precision.BFLOAT16 else torch.float32)
    assert not output.requires_grad
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
