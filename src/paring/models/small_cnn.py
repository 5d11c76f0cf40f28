"""The demo's network: five convs, small enough to train in seconds."""

from collections import OrderedDict

from torch import nn


def small_cnn(num_classes: int = 10, in_channels: int = 1) -> nn.Sequential:
    """Build five stages of conv, batch norm and ReLU, with pooling after the first and third, and a linear head."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for index, width in enumerate((16, 32, 32, 64, 96), 1):
        layers[f"conv{index}"] = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        layers[f"bn{index}"] = nn.BatchNorm2d(width)
        layers[f"relu{index}"] = nn.ReLU(inplace=True)
        if index in (1, 3):
            layers[f"pool{index}"] = nn.MaxPool2d(2)
        in_channels = width
    layers.update(average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), linear=nn.Linear(in_channels, num_classes))
    return nn.Sequential(layers)
