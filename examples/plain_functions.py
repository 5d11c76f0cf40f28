"""2:4 and int8 with plain functions, in your own training loop."""

import torch
from torch import nn

import paring


def build() -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 36, 4))


torch.manual_seed(0)
images = torch.randn(256, 4, 8, 8)
labels = images.mean((2, 3)).argmax(1)

model = build()
paring.prune_nm(model, 2, 4, example_input=images[:2])
paring.fold_bn(model)
paring.quantize(model, example_input=images[:2])
paring.calibrate(model, images.split(64))

optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for step in range(60):
    if step == 50:
        paring.freeze_bn(model)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()

paring.export_onnx(model, images[:1], "classifier.onnx")
paring.save(model, "classifier.ckpt")
restored = paring.load("classifier.ckpt", build())
print(paring.describe_layers(restored))
