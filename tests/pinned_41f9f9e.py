"""The user's code of the runs in fixtures/41f9f9e. They hold its digest, so it never changes."""

import torch
from torch import nn


class Detector(nn.Module):
    """For each cell of 16 pixels, four box values and two class logits."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 6, 4, 4))

    def forward(self, x):
        return self.body(x)


def decode(raw):
    raw = raw.flatten(2).mT
    return torch.cat([raw[..., :2].sigmoid() * 32, 32 + raw[..., 2:4].sigmoid() * 32], 2), raw[..., 4:].sigmoid()


class Scaled(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.body, self.factor = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)), factor
        for number, parameter in enumerate(self.parameters()):
            parameter.data = (torch.arange(parameter.numel()) * (37 + number) % 16 / 8 - 1).reshape(parameter.shape)

    def forward(self, x):
        return self.body(x * self.factor)


def batches():
    values = (torch.arange(12 * 6 * 8) ** 2 % 251 / 128 - 1).reshape(12, 6, 8)
    return [(x, x[:, :3].argmax(1)) for x in values]
