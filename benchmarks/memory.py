"""The peak memory of whole runs on large inputs, beside that of a run on small ones.

python benchmarks/memory.py
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from publishing import show
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __init__(self, count: int, shape: list[int], first: int) -> None:
        self.count, self.shape, self.first = count, shape, first

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.rand(self.shape, generator=torch.Generator().manual_seed(self.first + index)), index % 2


class Data:
    num_classes = 2

    def __init__(self, count: int, height: int, width: int, batch: int) -> None:
        sizes = {"train": count, "val": 16, "test": 16}
        for offset, (split, size) in enumerate(sizes.items()):
            loader = DataLoader(Noise(size, [3, height, width], offset * count), batch)
            setattr(self, f"{split}_dataloader", lambda loader=loader: loader)


def wide() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32768, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def convs() -> nn.Module:
    body = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU()
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))


JOBS = {  # model, pruning, calibration images, height, width, batch size
    "A small network, 32 x 32": ("convs", "asp", 1024, 32, 32, 64),
    "`Linear(32768, 64)`, `prune=asp`": ("wide", "asp", 1024, 32, 32, 64),
    "`Linear(32768, 64)`, `prune=obs`": ("wide", "obs", 1024, 32, 32, 64),
    "256 images of 640 x 480": ("convs", "asp", 256, 480, 640, 16),
    "1,024 images of 640 x 480": ("convs", "asp", 1024, 480, 640, 16),
}


def peak_megabytes(model: str, prune: str, count: int, height: int, width: int, batch: int) -> float:
    words = f"model=custom model._target_=memory.{model} data=custom data._target_=memory.Data data.count={count}"
    words += f" data.height={height} data.width={width} data.batch={batch} calibration.samples={count} prune={prune}"
    words += " quant=ptq baseline.epochs=0 trainer.max_epochs=0 logger=none"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "paring", "train", *words.split(), f"hydra.run.dir={folder}/run"]
        child = subprocess.Popen(
            [*command, f"cache_dir={folder}"], cwd=Path(__file__).parent, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"the run failed: {words}")
    return usage.ru_maxrss / 1024


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    peaks = {name: peak_megabytes(*job) for name, job in JOBS.items()}
    rows = [(name, f"{peak:,.0f}", f"{peak / next(iter(peaks.values())):.2f}") for name, peak in peaks.items()]
    show(["Run, with `quant=ptq`", "Peak MB", "Against the first"], rows)


if __name__ == "__main__":
    main()
