"""Muon and the learning rate schedules."""

import pytest
import torch
from torch import nn

from warplab.training.optimizers import Muon, get_lr_factor


def test_step_schedule_matches_paper():
    factors = [get_lr_factor("steps", epoch / 200) for epoch in (0, 59, 60, 119, 120, 160, 199)]
    assert factors == pytest.approx([1, 1, 0.2, 0.2, 0.04, 0.008, 0.008])


@pytest.mark.parametrize("shape", [(8, 20), (20, 8)])
def test_muon_matches_torch_muon(shape):
    torch.manual_seed(0)
    initial_weights = torch.randn(shape)
    kernel, matrix = (
        nn.Parameter(initial_weights[:, :, None, None].clone()),
        nn.Parameter(initial_weights.clone()),
    )
    optimizer = Muon([kernel], torch.tensor(0.1), 0.1, torch.bfloat16)
    reference = torch.optim.Muon([matrix], 0.1, 0.1, Muon.MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        matrix.grad = torch.randn(shape)
        kernel.grad = matrix.grad[:, :, None, None].clone()
        optimizer.step()
        reference.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * (matrix - initial_weights).norm()
