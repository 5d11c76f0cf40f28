"""The memory and the time that ONNX Runtime takes to load ResNet-18's plain and packed files.

python benchmarks/loading.py
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from publishing import show
from torchvision.models import resnet18

import paring
from paring.plugins.registry import TARGETS
from paring.targets.backend import backend_of

RECIPES = {"int8": (False, 7), "2:4 and int8": (True, 7), "4 bits": (False, 4)}


def rows(folder: Path) -> Iterator[tuple[str, ...]]:
    for name, (sparse, bits) in RECIPES.items():
        torch.manual_seed(0)
        model, x = resnet18().eval(), torch.randn(2, 3, 224, 224)
        if sparse:
            paring.prune_nm(model, example_input=x)
        paring.fold_bn(model, example_input=x)
        paring.quantize(model, example_input=x, weight_bits=bits)
        paring.calibrate(model, [x])
        paring.export_onnx(model, x, plain := folder / f"{sparse}{bits}.onnx")
        files = plain, paring.export_packed(plain, x)
        costs = [backend_of(TARGETS["cpu"]).load_cost(file) for file in files]
        yield (
            name,
            " / ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files),
            " / ".join(f"{cost['load_ms']:.0f}" for cost in costs),
            " / ".join(f"{cost['load_bytes'] / 1e6:.0f}" for cost in costs),
            f"{costs[1]['load_bytes'] / costs[0]['load_bytes']:.1f}",
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        headings = ["Plain / packed", "File, MB", "To load, ms", "To load, MB", "Times the plain file's memory"]
        show(headings, list(rows(Path(folder))))


if __name__ == "__main__":
    main()
