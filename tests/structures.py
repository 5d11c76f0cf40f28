"""Small networks with the structures that segmenters, detectors, upscalers and transformers have."""

import warnings

import torch
import torch.nn.functional as F
from networks import conv_bn, head
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.utils import parametrizations
from torchvision.models import VisionTransformer as TorchvisionTransformer
from torchvision.models.shufflenetv2 import InvertedResidual
from torchvision.ops import FrozenBatchNorm2d


def unit(inputs, outputs, kernel=3, stride=1):
    return nn.Sequential(*conv_bn(inputs, outputs, kernel, stride), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, groups=1):
        super().__init__()
        self.top, self.low = unit(3, 16), unit(16, 32, stride=2)
        self.up, self.norm = nn.ConvTranspose2d(32, 16, 3, 2, 1, groups=groups), nn.BatchNorm2d(16)
        self.join, self.out = unit(32, 16), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skip = self.top(x)
        up = self.norm(self.up(self.low(skip), output_size=skip.shape[2:])).relu()
        return self.out(self.join(torch.cat([skip, up], 1)))


class Yolo(nn.Module):
    def __init__(self, by_attribute=False):
        super().__init__()
        self.half_width, self.by_attribute = 16, by_attribute
        self.first, self.last, self.head = unit(3, 32), unit(48, 16, 1), head(16, 3)
        self.f = nn.Sequential(unit(16, 16), unit(16, 16))

    def forward(self, x):
        x = self.first(x)
        a, b = x.split((self.half_width, self.half_width), 1) if self.by_attribute else x.chunk(2, 1)
        return self.head(self.last(torch.cat([a, b, b + self.f(b)], 1)))


def frozen():
    norm = FrozenBatchNorm2d(16)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    return nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), norm, nn.ReLU(), unit(16, 16), head(16, 3))


def group_normed():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.ReLU(), unit(32, 16), head(16, 3))


def upscaler():
    body = nn.PixelUnshuffle(2), unit(64, 32), nn.Conv2d(32, 64, 3, padding=1), nn.PixelShuffle(2), nn.PReLU(16)
    return nn.Sequential(unit(3, 16), *body, nn.Conv2d(16, 3, 3, padding=1))


def shuffle_net():
    return nn.Sequential(unit(3, 16), InvertedResidual(16, 64, 2), InvertedResidual(64, 64, 1), head(64, 3))


def grouped_shuffle():
    return nn.Sequential(unit(3, 16), conv_bn(16, 32, groups=2), nn.ChannelShuffle(2), unit(32, 16), head(16, 3))


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))


def volumes():
    body = nn.Conv3d(1, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.Conv3d(16, 16, 3), nn.ReLU()
    return nn.Sequential(nn.Unflatten(1, (1, 3)), *body, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(24, 16, 2, batch_first=True, bidirectional=True)
        self.gru, self.cell, self.fc = nn.GRU(32, 16, batch_first=True), nn.GRUCell(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        states = self.gru(self.lstm(x.transpose(1, 2).flatten(2))[0])[0]
        return self.fc(self.cell(states[:, -1], states[:, 0]))


def reparametrized():
    convs = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(4)]
    parametrizations.weight_norm(convs[0]), parametrizations.spectral_norm(convs[1]), nn.utils.spectral_norm(convs[2])
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(convs[3])
    model = nn.Sequential(unit(3, 16), *(nn.Sequential(conv, nn.ReLU()) for conv in convs), head(16, 3))
    with torch.no_grad():
        for _ in range(10):  # a spectral norm starts far from its value
            model(torch.randn(2, 3, 8, 8))
    return model


class Block(nn.Module):
    """Attention as people write it, with sizes that no attribute holds."""

    def __init__(self, style):
        super().__init__()
        self.style, self.num_heads, self.width = style, 4, 16
        self.norm, self.qkv, self.proj = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x):
        b, n, c = x.shape
        qkv = self.qkv(self.norm(x))
        if self.style == "reshape":
            q, k, v = qkv.reshape(b, n, 3, self.num_heads, c // self.num_heads).permute(2, 0, 3, 1, 4).unbind(0)
            mixed = (q @ k.transpose(-2, -1) * 0.5).softmax(-1) @ v
        else:
            q, k, v = (part.view(b, n, 4, c // 4).transpose(1, 2) for part in qkv.split(self.width, dim=2))
            mixed = F.scaled_dot_product_attention(q, k, v)
        x = x + self.proj(mixed.transpose(1, 2).reshape(b, n, c))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.patches, self.block, self.fc = nn.Conv2d(3, 16, 4, 4), Block(style), nn.Linear(16, 3)

    def forward(self, x):
        return self.fc(self.block(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


def torchvision_vit():
    model = TorchvisionTransformer(8, 4, 2, 4, 32, 64, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(200, 32), nn.Linear(32, 32), nn.Linear(32, 200, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.mix(self.embed(tokens)).relu())


CUTTABLE = {
    "unet": UNet,
    "grouped_unet": lambda: UNet(groups=2),
    "yolo": Yolo,
    "yolo_split": lambda: Yolo(by_attribute=True),
    "frozen": frozen,
    "group_norm": group_normed,
    "upscaler": upscaler,
    "shuffle_net": shuffle_net,
    "grouped_shuffle": grouped_shuffle,
    "perceptron": perceptron,
    "volumes": volumes,
    "reshaped_heads": lambda: Transformer("reshape"),
    "split_heads": lambda: Transformer("split"),
    "timm_vit": lambda: VisionTransformer(8, 4, num_classes=3, embed_dim=32, depth=2, num_heads=4, qk_norm=True),
    "torchvision_vit": torchvision_vit,
}
STRUCTURES = CUTTABLE | {"recurrent": Recurrent, "reparametrized": reparametrized}
