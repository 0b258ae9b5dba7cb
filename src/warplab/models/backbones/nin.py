"""Network in Network, as RotNet (Gidaris et al., 2018) uses it."""

from torch import nn


class ConvUnit(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )


def build_network_in_network(channels: int) -> list[nn.Sequential]:
    def build_block(in_channels: int, kernel_size: int, *pool: nn.Module) -> nn.Sequential:
        units = ConvUnit(in_channels, 192, kernel_size), ConvUnit(192, 192), ConvUnit(192, 192)
        return nn.Sequential(*units, *pool)

    first_units = ConvUnit(channels, 192, 5), ConvUnit(192, 160), ConvUnit(160, 96)
    return [
        nn.Sequential(*first_units, nn.MaxPool2d(3, 2, 1)),
        build_block(96, 5, nn.AvgPool2d(3, 2, 1)),
        build_block(192, 3),
        build_block(192, 3),
    ]
