"""torchvision's ResNets, regrouped into blocks that keep torchvision's key names."""

from collections import OrderedDict

from torch import nn

SMALL_STEM_UP_TO = 64  # pixels; ImageNet's stem would reduce such images to 2×2 at the last block


def build_resnet(name: str, channels: int, small_stem: bool) -> list[nn.Sequential]:
    from torchvision.models import get_model  # lazy: the import takes about a second

    model = get_model(name)
    if small_stem:
        model.conv1, model.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
    elif channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    groups = [("conv1", "bn1", "relu", "maxpool", "layer1"), ("layer2",), ("layer3",), ("layer4",)]
    return [
        nn.Sequential(OrderedDict((key, getattr(model, key)) for key in group)) for group in groups
    ]
