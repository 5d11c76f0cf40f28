"""The CIFAR ResNets of He et al. (2016), with shortcuts that have no parameters."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Two convs and a shortcut. A block that widens also halves the height and the width.

    Its shortcut then takes every second pixel, and gains `padding` channels of zeros on each side.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.padding = (out_channels - in_channels) // 2
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride=2 if self.padding else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        if self.padding:
            # `F.pad` takes a pair for each axis from the last: the width, the height, and then the channels.
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(branch + x, inplace=True)


def _stage(blocks: int, in_width: int, width: int) -> nn.Sequential:
    """Return a stage of `blocks` blocks, of which only the first may change the width."""
    first = Block(in_width, width)
    others = [Block(width, width) for _ in range(blocks - 1)]
    return nn.Sequential(first, *others)


class CifarResNet(nn.Module):
    """A ResNet with three stages of `blocks` blocks each, of 16, 32 and 64 channels. It has 6 x `blocks` + 2 layers."""

    def __init__(self, blocks: int, num_classes: int = 10, in_channels: int = 3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(blocks, 16, 16)
        self.layer2 = _stage(blocks, 16, 32)
        self.layer3 = _stage(blocks, 32, 64)
        self.linear = nn.Linear(64, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(F.relu(self.bn1(self.conv1(x)), inplace=True))))
        logits: Tensor = self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


resnet20 = partial(CifarResNet, 3)
resnet56 = partial(CifarResNet, 9)
