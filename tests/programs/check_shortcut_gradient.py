"""Assert that a residual shortcut with few input channels matches a float64 convolution."""

import torch

from warplab.models.backbones.wrn import Residual

for channels in (1, 3, 7):
    unit = Residual(channels, 128, 2).to(memory_format=torch.channels_last)
    x = torch.randn(84, channels, 16, 16).contiguous(memory_format=torch.channels_last)
    (weight,) = unit.shortcut.parameters()
    expected = torch.nn.functional.conv2d(x.double(), weight.double(), stride=2)
    torch.testing.assert_close(unit.shortcut(x), expected.float())
    gradient, expected_gradient = (
        torch.autograd.grad(y.square().mean(), weight) for y in (unit.shortcut(x), expected)
    )
    torch.testing.assert_close(gradient, expected_gradient)
