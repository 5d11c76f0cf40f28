"""A detector as a custom task: garments on a canvas, found by their centres, and scored by mAP. It needs pycocotools.

cd examples
paring train model=custom model._target_=detector.Detector data=custom data._target_=detector.Scenes \
    task=custom task._target_=detector.task quant=ptq
"""

from importlib import resources

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.detection import MeanAveragePrecision

import paring

SIDE, STRIDE, CLASSES = 64, 8, [1, 7, 8]  # trousers, sneakers and bags


def loss(output, targets):
    """The cell that holds a box's centre should give its class, and the distances to its sides."""
    wanted, errors = torch.zeros_like(output["heat"]), []
    for index, target in enumerate(targets):
        column, row = ((target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2 // STRIDE).long().T
        wanted[index, target["labels"], row, column] = 1
        errors.append(output["boxes"][index, :, row, column].T - target["boxes"])
    return 50 * F.binary_cross_entropy_with_logits(output["heat"], wanted) + torch.cat(errors).abs().mean() / STRIDE


def decode(output):
    heat = output["heat"].sigmoid()
    scores, labels = (heat * (heat == F.max_pool2d(heat, 3, 1, 1))).flatten(2).max(1)
    boxes, best = output["boxes"].flatten(2).mT, scores.topk(4).indices
    return [{"boxes": boxes[i, top], "scores": scores[i, top], "labels": labels[i, top]} for i, top in enumerate(best)]


def task():
    return paring.CustomTask(loss, MeanAveragePrecision(), decode=decode, name="map")


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        steps = [(1, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
        blocks = [(nn.Conv2d(a, b, 3, s, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b, s in steps]
        self.body = nn.Sequential(*(layer for block in blocks for layer in block))
        self.heat, self.sides = nn.Conv2d(64, len(CLASSES), 1), nn.Conv2d(64, 4, 1)
        nn.init.constant_(self.heat.bias, -4)
        places = torch.arange(STRIDE / 2, SIDE, STRIDE)
        self.register_buffer("centres", torch.stack(torch.meshgrid(places, places, indexing="xy")).repeat(2, 1, 1))

    def forward(self, x):
        x = self.body(x)
        return {"heat": self.heat(x), "boxes": self.centres + 2 * STRIDE * self.sides(x)}


class Scenes:
    def __init__(self, scenes=1500):
        with np.load(resources.files("paring.data.images") / "fashion_mini/fashion_mini.npz") as stored:
            images, labels = torch.from_numpy(stored["train_images"]), stored["train_labels"]
        items = [(images[i].reshape(28, 28) / 255, CLASSES.index(y)) for i, y in enumerate(labels) if y in CLASSES]
        parts = {
            "train": (items[:-600], scenes),
            "val": (items[-600:-300], scenes // 5),
            "test": (items[-300:], scenes // 5),
        }
        draw = np.random.default_rng(0)
        self.splits = {name: [self._scene(own, draw) for _ in range(count)] for name, (own, count) in parts.items()}

    @staticmethod
    def _scene(items, draw):
        canvas, boxes, labels = torch.zeros(1, SIDE, SIDE), [], []
        for quarter in draw.permutation(4)[: draw.integers(1, 4)]:
            image, label = items[draw.integers(len(items))]
            top, left = (32 * part + draw.integers(5) for part in divmod(quarter, 2))
            canvas[0, top : top + 28, left : left + 28] = image
            rows, columns = (image > 0.1).nonzero().T
            boxes.append([left + columns.min(), top + rows.min(), left + columns.max() + 1, top + rows.max() + 1])
            labels.append(label)
        return canvas, {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}

    def _loader(self, split):
        def collate(samples):
            return torch.stack([image for image, _ in samples]), [target for _, target in samples]

        return DataLoader(self.splits[split], 32, shuffle=split == "train", collate_fn=collate)

    def train_dataloader(self):
        return self._loader("train")

    def val_dataloader(self):
        return self._loader("val")

    def test_dataloader(self):
        return self._loader("test")
