"""`prune=asp quant=qat` through export and parity on many architectures, with small inputs and a few steps.

python benchmarks/zoo.py
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import torch
from publishing import show

import paring
from paring.cli.main import main as command
from paring.system.user_code import import_callable
from paring.targets.onnx.runtime import Session

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from samples import write_class_folder

TORCHVISION = ("resnet18", "resnet50", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "densenet121",
               "convnext_tiny", "vit_b_16", "swin_t")  # fmt: skip
MODELS = {
    **{name: ["model=torchvision", f"model.name={name}", "model.pretrained=false"] for name in TORCHVISION},
    "vit_tiny_patch16_224": ["model=timm", "model.name=vit_tiny_patch16_224", "model.pretrained=false"],
    **{
        name: ["model=custom", f"model._target_=networks.{name}"] for name in ("PreActivation", "Shared", "Untraceable")
    },
}
JOB = [
    "prune=asp",
    "quant=qat",
    "quant.float_layers=0",
    "data=folder",
    "data.image_size=64",
    "data.batch_size=24",
    "baseline.epochs=4",
    "baseline.lr=0.001",
    "trainer.max_epochs=1",
    "optim=sgd",
    "optim.lr=0.001",
    "trainer.gradient_clip_val=1",  # a barely trained network can blow up in one step once its norms are frozen
    "calibration.samples=96",
    "logger=none",
]


def row(name: str, folder: Path) -> list[object]:
    summary = json.loads((folder / "summary.json").read_text())
    exported, layers, target = summary["exported"], summary["layers"], summary["config"]["model"].get("_target_")
    model = paring.load(folder, import_callable(target, "model")() if target else None)
    images = torch.randn(32, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, nudged = model(images), model(images * (1 + 1e-4))
    error, noise = (
        (logits - expected).norm() / expected.norm() for logits in (Session(folder / "model.onnx")(images), nudged)
    )
    kinds = {"prune": "dense", "quant": "float input", "fold": "BN unfolded", "all": "untouched"}
    left = Counter(kinds[e["method"]] for e in summary["skipped"] if e["method"] in kinds and e["name"][0] != "(")
    untraced = ["not traced"] * any(entry["name"] == "(other activations)" for entry in summary["skipped"])
    return [
        f"`{name}`",
        f"{sum(layer['pattern'] is not None for layer in layers)} / {len(layers)}",
        f"{exported['sparsity']:.1%}",
        f"{exported['integer_layers']} / {exported['float_layers']}",
        f"{summary['dense']['bytes'] / exported['bytes']:.1f}",
        f"{exported['agreement']:.1%}",
        f"{error:.1%}",
        f"{noise:.1%}",
        ", ".join([*(f"{count} {kind}" for kind, count in left.items()), *untraced]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/zoo"))
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    if not (images := args.out / "images").exists():
        write_class_folder(images, {"train": 32, "val": 4, "test": 50}, size=32)
    rows = []
    for name in args.only:
        words = [*MODELS[name], *JOB, f"data.root={images}", f"hydra.run.dir={args.out / name}"]
        done = (args.out / name / "summary.json").exists() or command(["train", *words]) == 0
        rows.append(row(name, args.out / name) if done else [f"`{name}`", "failed", *[""] * 7])
    headings = ["Model", "2:4 layers", "Zeros in file", "Integer / float operators", "Times smaller", "Agreement"]
    show([*headings, "Logit error", "Noise", "Left"], rows)


if __name__ == "__main__":
    main()
