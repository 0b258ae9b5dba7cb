"""Wide ResNet (Zagoruyko and Komodakis, 2016), with pre-activation units."""

from torch import Tensor, nn

from warplab.core.out_of_memory import validate_memory_requirement

SIMD_WIDTH = 16  # float32 channels in the widest SIMD register


class Residual(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, preactivate: bool = True
    ) -> None:
        super().__init__()
        self.activate = build_activation(in_channels) if preactivate else nn.Identity()
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        )
        changes_shape = in_channels != out_channels or stride != 1
        self.shortcut = (
            _build_projection(in_channels, out_channels, stride) if changes_shape else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        shortcut = x if self.shortcut is None else self.shortcut(activated)
        result: Tensor = self.body(activated) + shortcut
        return result


def _build_projection(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    if in_channels >= SIMD_WIDTH:
        return nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
    # Equivalent to a strided 1×1 convolution, whose backward pass in oneDNN corrupts memory with
    # fewer than SIMD_WIDTH channels (oneDNN issue #6035).
    return nn.Sequential(
        nn.AvgPool2d(1, stride), nn.Conv2d(in_channels, out_channels, 1, bias=False)
    )


def build_activation(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def build_residual_block(
    in_channels: int, out_channels: int, unit_count: int, stride: int, preactivate: bool = True
) -> nn.Sequential:
    remaining_units = (Residual(out_channels, out_channels) for _ in range(unit_count - 1))
    return nn.Sequential(Residual(in_channels, out_channels, stride, preactivate), *remaining_units)


def build_wide_resnet(
    channels: int, depth: int, width: int
) -> tuple[list[nn.Sequential], nn.Sequential]:
    """Return the three blocks, with the stem in the first, and the final activation."""
    widths = [16, 16 * width, 32 * width, 64 * width]
    estimated_parameters = (
        9 * (depth - 4) // 3 * sum(channel_count**2 for channel_count in widths[1:])
    )
    validate_memory_requirement(
        estimated_parameters, f"wrn-{depth}-{width}", "choose a smaller pretrain.backbone"
    )
    blocks = [
        build_residual_block(widths[i], widths[i + 1], (depth - 4) // 6, stride)
        for i, stride in enumerate((1, 2, 2))
    ]
    blocks[0].insert(0, nn.Conv2d(channels, widths[0], 3, 1, 1, bias=False))
    return blocks, build_activation(widths[-1])
