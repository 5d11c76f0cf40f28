"""Small networks, each with a structure that compression can get wrong."""

import os
import signal
import time

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import efficientnet, mobilenetv3
from torchvision.models.resnet import BasicBlock


def conv_bn(inputs, outputs, kernel=3, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def head(width, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def settled(model):
    """Give the batch norms the uneven statistics and scales of a trained model."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.3, 1.5)
                if module.affine:
                    module.weight.uniform_(0.5, 1.5)
                    module.bias.normal_(0.1, 0.2)
    return model.eval()


class Residual(nn.Module):
    """torchvision's own block, with its shared in-place ReLU, and a dropout that reads `self.training`."""

    def __init__(self, num_classes=3, in_channels=3):
        super().__init__()
        self.stem = conv_bn(in_channels, 16)
        self.block = BasicBlock(16, 32, 2, conv_bn(16, 32, 1, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(32, num_classes)

    def forward(self, x):
        x = self.pool(self.block(F.relu(self.stem(x))))
        return self.fc(F.dropout(torch.flatten(x, 1), 0.2, self.training))


def deep(num_classes=3):
    blocks = nn.Sequential(*(BasicBlock(16, 16) for _ in range(4)))
    return nn.Sequential(nn.Sequential(conv_bn(3, 16), nn.ReLU()), blocks, head(16, num_classes))


class Mobile(nn.Module):
    """Depthwise, grouped and one-channel convs, and a concatenation."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.stem, self.depthwise = conv_bn(3, 16), conv_bn(16, 16, groups=16)
        self.widen, self.grouped = conv_bn(16, 16, 1), conv_bn(16, 16, groups=2)
        self.single = nn.Conv2d(16, 1, 1)
        self.mix, self.head = conv_bn(33, 16, 1), head(16, num_classes)

    def forward(self, x):
        x = F.relu6(self.depthwise(F.relu6(self.stem(x))))
        y = F.relu(self.grouped(F.relu(self.widen(x))))
        return self.head(F.relu(self.mix(torch.cat([x, y, self.single(y)], 1))))


class PreActivation(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.branch = nn.Sequential(
            nn.BatchNorm2d(16), nn.ReLU(), *conv_bn(16, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1)
        )
        self.end = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), head(16, num_classes))

    def forward(self, x):
        x = self.stem(x)
        return self.end(x + self.branch(x))


class Shared(nn.Module):
    """One layer that runs twice, and two layers with one weight."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.stem, self.twice = conv_bn(3, 16), nn.Conv2d(16, 16, 3, padding=1)
        self.first, self.second, self.head = conv_bn(16, 16), conv_bn(16, 16), head(16, num_classes)
        self.second[0].weight = self.first[0].weight

    def forward(self, x):
        x = F.relu(self.twice(F.relu(self.twice(F.relu(self.stem(x))))))
        return self.head(F.relu(self.second(F.relu(self.first(x)))))


class Untraceable(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.stem, self.body, self.head = conv_bn(3, 16), conv_bn(16, 16), head(16, num_classes)

    def forward(self, x):
        x = F.relu(self.stem(x))
        if x.shape[-1] > 4:
            x = F.max_pool2d(x, 2)
        return self.head(F.relu(self.body(x)))


class Branching(Untraceable):
    """Chooses its path by the values of its input."""

    def forward(self, x):
        x = F.relu(self.stem(x))
        return self.head(F.relu(self.body(x if x.isfinite().all() else -x)))


class Attending(nn.Module):
    """torch's encoder layer, whose fast path reads raw weights, and a parent that reads a weight itself."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 4, 4)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.read, self.unused, self.fc = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, num_classes)

    def forward(self, x):
        x = self.encoder(self.patches(x).flatten(2).transpose(1, 2))
        return self.fc(F.linear(x, self.read.weight, self.read.bias).mean(1))


def signal_net(num_classes=3, in_channels=4):
    body = (
        nn.Conv1d(in_channels, 16, 3),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Conv1d(16, 8, 3),
        nn.ReLU(),
    )
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(64, num_classes))


def fragile(num_classes=3, crash=False):
    if crash:
        os.kill(os.getpid(), signal.SIGKILL)
    return Residual(num_classes)


class Unexportable(Residual):
    def forward(self, x):
        logits = super().forward(x)
        return logits + torch.special.bessel_j0(logits.detach())


class Scaling(Residual):
    def __init__(self, num_classes=3, in_place=False):
        super().__init__(num_classes)
        self.in_place = in_place

    def forward(self, x):
        return super().forward(x.mul_(2) if self.in_place else x.mul(2))


class LeNet(nn.Module):
    def __init__(self, num_classes=10, in_channels=1):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(in_channels, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2 = nn.Linear(256, 120), nn.Linear(120, num_classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv2(F.max_pool2d(F.relu(self.conv1(x)), 2))), 2)
        return self.fc2(F.relu(self.fc1(x.view(x.size(0), -1))))


class Stuck(Residual):
    """Rank 1 fails, and rank 0 waits as it would in an NCCL collective."""

    def forward(self, x):
        if self.training and torch.is_grad_enabled() and torch.distributed.is_initialized():
            assert torch.distributed.get_rank() == 0
            time.sleep(3600)
        return super().forward(x)


def perceptron(num_classes=3, **ignored):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, num_classes))


class Reader(nn.Module):
    """Takes keywords, and gives a dict in which the logits are not first."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.embed, self.fc = nn.Linear(4, 16), nn.Linear(16, num_classes)

    def forward(self, signal, mask):
        features = (self.embed(signal).relu() * mask[..., None]).mean(1)
        return {"features": features, "logits": self.fc(features)}


def hard_gated(num_classes=3):
    """MobileNetV3's block: hard-swish, and squeeze-excite with a hard sigmoid."""
    block = mobilenetv3.InvertedResidualConfig(16, 3, 32, 16, True, "HS", 1, 1, 1.0)
    body = mobilenetv3.InvertedResidual(block, nn.BatchNorm2d)
    return nn.Sequential(conv_bn(3, 16), nn.Hardswish(inplace=True), body, head(16, num_classes))


def soft_gated(num_classes=3):
    """EfficientNet's block: SiLU, squeeze-excite and stochastic depth."""
    body = efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 16, 16, 1), 0.1, nn.BatchNorm2d)
    return nn.Sequential(conv_bn(3, 16), nn.SiLU(), body, head(16, num_classes))


def per_pixel(num_classes):
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, num_classes, 1))


def regressor(num_classes):
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, num_classes))


class Mixed(nn.Module):
    """A 3 x 3 conv, a strided 1 x 1 conv with its norm, both kinds of attention, and a head of odd sizes."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 32, 1, 2), nn.BatchNorm2d(32))
        self.block = nn.TransformerEncoderLayer(32, 2, 128, 0.0, batch_first=True)
        self.cross, self.head = nn.MultiheadAttention(32, 2, batch_first=True), nn.Linear(32, num_classes)

    def forward(self, x):
        tokens = self.block(self.stem(x).flatten(2).mT)
        return self.head(self.cross(tokens[:, :1], tokens, tokens, need_weights=False)[0][:, 0])


def colour_meter(num_classes=3):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))
