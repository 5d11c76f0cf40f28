"""Whether a cut gives what was asked: a share of the time, or half the MACs of a segmenter, a detector or a ViT.

The weights are random, since neither depends on them. python benchmarks/cuts.py
"""

import argparse
import copy
import tempfile
import time
import warnings
from pathlib import Path

import timm
import torch
from publishing import show
from torch import nn
from torchvision import models

import paring
from paring.graph.calls import flat_output, probe
from paring.layers.macs import layer_macs
from paring.run.processes.process import prepare_process
from paring.targets.onnx.runtime import Session, latencies_ms

BARE = {"weights_backbone": None, "num_classes": 5}
FAMILIES = {
    "`fcn_resnet50`": (lambda: models.segmentation.fcn_resnet50(**BARE), 64),
    "`deeplabv3_resnet50`": (lambda: models.segmentation.deeplabv3_resnet50(**BARE), 64),
    "`deeplabv3_mobilenet_v3_large`": (lambda: models.segmentation.deeplabv3_mobilenet_v3_large(**BARE), 64),
    "`retinanet_resnet50_fpn`": (
        lambda: models.detection.retinanet_resnet50_fpn(min_size=128, max_size=128, score_thresh=0, **BARE),
        128,
    ),
    "`ssdlite320_mobilenet_v3_large`": (lambda: models.detection.ssdlite320_mobilenet_v3_large(**BARE), 320),
    "`vit_b_32`": (lambda: models.vit_b_32(image_size=96), 96),
    "timm's `vit_tiny_patch16_224`": (lambda: timm.create_model("vit_tiny_patch16_224"), 224),
}


def in_int8(model: nn.Module, x: torch.Tensor) -> None:
    paring.fold_bn(model)
    paring.quantize(model, weight_bits=7, placement="auto", activation_grid="auto", example_input=x)
    paring.calibrate(model, [x])


def timed(name: str, integer: bool, folder: Path) -> list[object]:
    """The files are made and timed anew here, so the figure is not the planner's own."""
    dense, (x, *batches) = models.get_model(name), torch.randn(5, 8, 3, 224, 224)
    paring.reestimate_bn(dense.eval(), batches)
    number_format = (lambda model: in_int8(model, x[:2])) if integer else None
    model, began = copy.deepcopy(dense), time.perf_counter()
    deployment = paring.Deployment(number_format=number_format, cache=folder)
    paring.prune_channels(model, x[:2], latency=0.5, deployment=deployment)
    seconds, macs = time.perf_counter() - began, layer_macs(model, x[:1])[1] / layer_macs(dense, x[:1])[1]
    for each, path in zip((dense, model), paths := [folder / "uncut.onnx", folder / "cut.onnx"], strict=True):
        if number_format is not None:
            number_format(each)
        paring.export_onnx(each, x[:1], path)
    uncut, cut = latencies_ms(paths, x[:1], seconds=4)
    return [
        f"`{name}`",
        "int8" if integer else "float",
        f"{uncut:.1f}",
        f"**{cut / uncut:.3f}**",
        f"{macs:.0%}",
        f"{seconds:.0f}",
    ]


def halved(name: str, folder: Path) -> list[object]:
    build, size = FAMILIES[name]
    model, (x, *batches) = build().eval(), torch.rand(3, 4, 3, size, size)
    for layer in (m for m in model.modules() if isinstance(m, nn.Linear) and not m.weight.any()):
        layer.reset_parameters()  # torchvision's ViT starts with a head of zeros
    for layer in (m for m in getattr(model, "head", nn.Identity()).modules() if isinstance(m, nn.Conv2d)):
        nn.init.kaiming_normal_(layer.weight)  # or else a detector's scores all tie, and their order is arbitrary
    before = layer_macs(model, x[:1])[1]
    paring.prune_channels(model, x[:1], macs=0.5)
    paring.reestimate_bn(model, batches)
    paring.export_onnx(model, x[:1], folder / "model.onnx")
    outputs = Session(folder / "model.onnx").outputs(x[1:2])
    expected, actual = probe(model, x[1:2]), flat_output(outputs)
    if len(outputs) == 3:  # detections whose scores tie come in any order, so each meets its nearest
        with torch.no_grad():
            expected, actual = (torch.column_stack([*side]) for side in (model(x[1:2])[0].values(), outputs))
        actual = actual[(expected[:, None] - actual).norm(dim=2).argmin(1)]
    error = float((actual - expected).norm() / expected.norm())
    return [name, f"{layer_macs(model, x[:1])[1] / before:.1%}", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("latency", "families"), default=["latency", "families"])
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", paring.ParingWarning)
    with tempfile.TemporaryDirectory() as folder:
        if "families" in args.only:
            rows = [halved(name, Path(folder)) for name in FAMILIES]
            show(["Model", "MACs left", "The file's relative error"], rows)
        if "latency" in args.only:
            names = ("resnet18", "resnet50", "mobilenet_v2")
            rows = [timed(name, integer, Path(folder)) for name in names for integer in (False, True)]
            headings = ["Model", "Format", "Uncut ms", "Share of the time", "MACs left", "Seconds to plan"]
            show(headings, rows)


if __name__ == "__main__":
    main()
