"""Removing channels, beside Torch-Pruning with the same CPU time. Results in --out are reused.

python benchmarks/channels.py --data cifar10-jpeg --weights resnet20-reference.safetensors --flowers flowers --publish
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from jobs import job_for, predictions
from lightning.pytorch.callbacks import Checkpoint
from presets import run_preset
from publishing import PAGE, publish
from reference import add_arguments
from torch import nn

import paring
from paring.layers.macs import layer_macs
from paring.run.baseline import dense_baseline
from paring.run.processes.process import prepare_process, quiet_libraries
from paring.run.training.module import TrainingModule
from paring.run.training.optimization import Optimization
from paring.run.training.trainer import fit
from paring.system.files import write_json

CRITERIA = ("L1", "Taylor", "FPGM")
CIFAR = "experiment=cifar10_half_macs data.root={data} weights={weights}"
FLOWERS = (
    "model=timm model.name=resnet18.a1_in1k data=folder data.root={flowers} data.image_size=96 baseline.epochs=4 "
    "model.head=new shrink=channels shrink.macs=0.25 distill=kd distill.features=10 bn=reestimate optim.lr=1e-3 "
    "data.flip=true trainer.max_epochs=5"
)
JOBS = {
    "untrained": (
        "ResNet-20, half the MACs, no training",
        f"{CIFAR} distill=none bn=auto trainer.max_epochs=0",
        (0.0,),
        1,
    ),
    "cifar": ("ResNet-20, half the MACs", CIFAR, (0.02, 0.05, 0.1), 1),
    "flowers": ("ResNet-18 on the flowers, a quarter of the MACs", FLOWERS, (1e-3, 3e-3, 1e-2), 3),
}
"""The title, Paring's overrides, the peer's learning rates and the number of seeds."""


def kept(path: Path, work: Callable[[], object]):
    if not path.exists():
        write_json(path, work())
    return json.loads(path.read_text())


@cache
def start(*overrides: str):
    job = job_for(list(overrides))
    return job.config, job.data, dense_baseline(job).eval()


def halved(dense: nn.Module, batches: list, criterion: str) -> nn.Module:
    """Half of every width that can be cut. ResNet-20's padded shortcuts fix all but its blocks' inner ones."""
    import torch_pruning as tp

    model, cifar = copy.deepcopy(dense).to(memory_format=torch.contiguous_format), hasattr(dense, "linear")
    fixed = [m for n, m in model.named_modules() if n in ("fc", "linear") or (cifar and (n == "conv1" or "conv2" in n))]
    importance = {
        "L1": tp.importance.GroupMagnitudeImportance(p=1),
        "Taylor": tp.importance.GroupTaylorImportance(),
        "FPGM": tp.importance.FPGMImportance(),
    }[criterion]
    pruner = tp.pruner.BasePruner(model, batches[0][0][:2], importance, pruning_ratio=0.5, ignored_layers=fixed)
    for images, labels in batches if criterion == "Taylor" else ():
        F.cross_entropy(model(images), labels).backward()
    pruner.step()
    model.zero_grad()
    return model.to(memory_format=torch.channels_last)


def run_peer(overrides: list[str], criterion: str, rate: float, steps: int, device: str) -> dict:
    """It trains for `steps`, and has its batch norms re-estimated, as Paring has."""
    config, data, dense = start(*overrides)
    batches = list(data.calibration(config["seed"], config["calibration"]["samples"]))
    model, began = halved(dense, batches, criterion), time.process_time()
    if steps:
        task = TrainingModule(model, Optimization(**{**config["optim"], "lr": rate}), layout=torch.channels_last)
        limits = {"max_epochs": steps, "max_steps": steps, "limit_val_batches": 0, "accelerator": device}
        fit(task, data, config.trainer.changed(**limits), [Checkpoint()], seed=config["seed"], checkpoint=None)
    seconds = time.process_time() - began
    paring.reestimate_bn(model.cpu(), [images for images, _ in batches])
    model.eval()
    scores = {s: float(torch.eq(*predictions(model, data.evaluation(s))).double().mean()) for s in ("val", "test")}
    macs = layer_macs(model, batches[0][0][:1])[1] / layer_macs(dense, batches[0][0][:1])[1]
    return {**scores, "seconds": seconds, "macs": macs, "epochs": steps / data.batch_count("train")}


def compare(name: str, args: argparse.Namespace) -> list[object]:
    title, words, rates, seeds = JOBS[name]
    overrides = [[*words.format(**vars(args)).split(), "threads=1", f"seed={seed}"] for seed in range(seeds)]
    ours = []
    for seed, given in enumerate(overrides):
        if not (folder := args.out / f"{name}-{seed}").exists():
            start(*given)  # trains the baseline, which both share and neither is charged for
        ours.append(run_preset(given, folder))
    seconds = statistics.mean(run["cpu_seconds"] for run in ours)

    def affordable() -> int:
        few, more = (run_peer(overrides[0], "L1", 1e-3, steps, "cpu")["seconds"] for steps in (10, 70))
        return round(seconds * 60 / (more - few))

    steps = kept(args.out / f"{name}-steps.json", affordable) if any(rates) else 0
    if args.side == "paring":
        return []

    def peer(criterion: str, rate: float, seed: int = 0) -> dict:
        path = args.out / f"{name}-{criterion}-{rate}-{seed}.json"
        return kept(path, lambda: run_peer(overrides[seed], criterion, rate, steps, args.device))

    criterion = max(CRITERIA, key=lambda criterion: peer(criterion, rates[len(rates) // 2])["val"])
    rate = max(rates, key=lambda rate: peer(criterion, rate)["val"])
    theirs = [peer(criterion, rate, seed) for seed in range(seeds)]
    return [
        title,
        f"{100 * statistics.mean(run['dense']['accuracy'] for run in ours):.2f}",
        f"**{100 * statistics.mean(run['exported']['accuracy'] for run in ours):.2f}**",
        f"{statistics.mean(run['compressed']['macs'] / run['dense']['macs'] for run in ours):.1%}",
        f"{statistics.mean(run['dense']['latency_ms'] / run['exported']['latency_ms'] for run in ours):.2f}",
        f"{seconds:.0f}",
        f"{100 * statistics.mean(run['test'] for run in theirs):.2f}",
        f"{theirs[0]['macs']:.1%}",
        criterion + f", lr {rate:g}, {theirs[0]['epochs']:.1f} epochs" * bool(steps),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--flowers", required=True, help="TensorFlow's flower photographs, split into class folders")
    parser.add_argument("--out", type=Path, default=Path("outputs/channels"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--side", choices=("both", "paring"), default="both")
    parser.add_argument("--device", default="cpu", help="where the peer takes the steps that the CPU time allows")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    with quiet_libraries():
        rows = [compare(name, args) for name in args.only]
    headings = ["Job", "Dense", "Paring", "MACs", "Times faster", "CPU s", "Torch-Pruning", "MACs", "Its best setting"]
    publish("channels", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
