"""Paring's speed beside its peers', taking turns in one process.

python benchmarks/speed.py --data cifar10-jpeg --weights resnet20-reference.safetensors --publish
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import step_speed
import torch
import torch.nn.functional as F
from publishing import PAGE, publish
from reference import Reference, add_arguments
from timing import interleaved, milliseconds, ratio, verdict
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune
from torchvision.models import resnet18, resnet50

import paring
from paring.cli.main import main as command
from paring.layers.checkpoints import read_checkpoint
from paring.run import whole_model
from paring.run.processes.process import prepare_process, quiet_libraries
from paring.targets.onnx.runtime import latencies_ms

Rows = Iterator[tuple[str, str, str, str]]


def steps(args: argparse.Namespace) -> Rows:
    return step_speed.rows(args.rounds)


def epoch(args: argparse.Namespace) -> Rows:
    """Dense training through the train command. A bare step on ready tensors runs, off its clock, after each step."""
    reference = Reference(args)
    model = reference.model().to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True, foreach=True)
    ready, bare = list(reference.data.calibration(0, 128 * 64)), []

    class TakingTurns(whole_model.Monitor):
        state_key = "Monitor"

        def on_train_batch_end(self, *arguments: object) -> None:
            super().on_train_batch_end(*arguments)
            began, (images, labels) = time.perf_counter(), ready[len(bare) % len(ready)]
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            bare.append(time.perf_counter() - began)
            self.restart_clock()

    whole_model.Monitor, original = TakingTurns, whole_model.Monitor
    with tempfile.TemporaryDirectory() as folder:
        limits = ["trainer.max_epochs=1", f"trainer.max_steps={args.steps}", "optim=sgd", "logger.mode=offline"]
        if command(["train", *reference.overrides, *limits, f"hydra.run.dir={folder}"]):
            raise SystemExit(1)
        seconds = read_checkpoint(Path(folder, "checkpoints", "last.ckpt"))["callbacks"]["Monitor"]["seconds"]
    whole_model.Monitor = original
    work = f"{len(bare)} steps through `train.py`, W&B on"
    yield work, f"{seconds:.1f} s", f"bare loop: {sum(bare):.1f} s", f"{seconds / sum(bare):.3f} times the cost"


def masks(args: argparse.Namespace) -> Rows:
    model = resnet50()
    names = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear) and name != "conv1"]
    weights = [model.get_submodule(name).weight.detach() for name in names]
    flat = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in weights)  # the sparsifier takes matrices only
    for layer, weight in zip(flat, weights, strict=True):
        layer.weight = nn.Parameter(weight.movedim(1, -1).flatten(1))
    sparsifier = WeightNormSparsifier(1.0, (1, 4), 2)
    sparsifier.prepare(flat, [{"tensor_fqn": f"{index}.weight"} for index in range(len(flat))])
    work = {
        algo: lambda algo=algo: [paring.nm_mask(weight, mask_algo=algo) for weight in weights]
        for algo in ("mask_1d", "mask_2d_greedy", "mask_2d_best")
    }
    times = interleaved({"peer": sparsifier.step, **work}, 3, warmup=0)
    for algo in work:
        peer = f"`WeightNormSparsifier` (1-D): {milliseconds(times['peer'])}"
        faster = verdict(ratio(times["peer"], times[algo]))
        yield f"2:4 masks for ResNet-50, `{algo}`", milliseconds(times[algo]), peer, faster


def exported(args: argparse.Namespace) -> Rows:
    """uint8 weights are right on every x86 processor; int8 weights only with VNNI."""
    from onnxruntime import quantization

    model, images = resnet18().eval(), torch.randn(8, 3, 224, 224)
    paring.reestimate_bn(model, [images])

    class Feed(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([{"input": images.numpy()}])

        def get_next(self) -> dict | None:
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as folder:
        dense, ours, theirs = (Path(folder, name) for name in ("dense.onnx", "ours.onnx", "theirs.onnx"))
        paring.export_onnx(model, images, dense)
        paring.fold_bn(model)
        paring.quantize(model)
        paring.calibrate(model, [images])
        kinds = quantization.QuantType
        for storage, kind in (("portable", kinds.QUInt8), ("int8", kinds.QInt8)):
            paring.export_onnx(model, images, ours, weight_storage=storage)
            options = {"per_channel": True, "activation_type": kinds.QUInt8, "weight_type": kind}
            quantization.quantize_static(dense, theirs, Feed(), **options)
            times = latencies_ms([ours, theirs, dense], images[:1], seconds=6)
            mine, peer = (
                f"{ms:.1f} ms, {path.stat().st_size / 1e6:.2f} MB"
                for ms, path in zip(times, (ours, theirs), strict=False)
            )
            result = f"{verdict(times[1] / times[0])}; {times[2] / times[0]:.2f} beside float"
            yield (
                f"int8 ResNet-18, `weight_storage={storage}`",
                mine,
                f"`quantize_static`, {kind.name}: {peer}",
                result,
            )


def scan(args: argparse.Namespace) -> Rows:
    reference, levels, results = Reference(args), (0.5, 0.7, 0.9), {}
    model, batches = reference.model(), reference.validation(1000)

    @torch.no_grad()
    def plain() -> None:
        results["plain"] = counts = []
        for layer in (module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)):
            original = layer.weight.clone()
            for level in levels:
                layer.weight.mul_(prune.L1Unstructured(level).compute_mask(original, torch.ones_like(original)))
                counts.append(sum(int((model(x.contiguous()).argmax(1) == y).sum()) for x, y in batches))
                layer.weight.copy_(original)

    def ours() -> None:
        table = paring.Scanner(model, batches).scan(paring.probes_for("unstructured", levels), whole_model=False)
        results["ours"] = [round(1000 * point["accuracy"]) for curve in table["layers"].values() for point in curve]

    times = interleaved({"plain": plain, "ours": ours}, args.scan_rounds, warmup=0)
    same = sum(a == b for a, b in zip(results["plain"], results["ours"], strict=True))
    rounds = sorted(a / b for a, b in zip(times["plain"], times["ours"], strict=True))
    faster = f"{verdict(ratio(times['plain'], times['ours']))} ({rounds[0]:.2f} to {rounds[-1]:.2f})"
    peer, equal = f"prune, evaluate, restore: {milliseconds(times['plain'])}", f"{same} of {len(results['ours'])}"
    yield "3 levels, 1,000 images", milliseconds(times["ours"]), peer, f"{faster}; {equal} counts equal"


def start_up(args: argparse.Namespace) -> Rows:
    run = partial(subprocess.run, capture_output=True)
    words = {"`--help`": "--help", "A config mistake": "prune.typo=1"}
    work = {name: partial(run, [sys.executable, "-m", "paring", "train", word]) for name, word in words.items()}
    times = interleaved({**work, "torch": partial(run, [sys.executable, "-c", "import torch"])}, 3, warmup=1)
    for name in work:
        faster = verdict(ratio(times["torch"], times[name]))
        yield name, milliseconds(times[name]), f"`import torch`: {milliseconds(times['torch'])}", faster


PARTS = {part.__name__: part for part in (steps, epoch, masks, exported, scan, start_up)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scan-rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=-1, help="cut the epoch short")
    args = parser.parse_args()
    prepare_process()
    for name in args.only:
        with quiet_libraries():
            publish(name, ["Work", "Paring", "Peer", "Result"], list(PARTS[name](args)), PAGE if args.publish else None)


if __name__ == "__main__":
    main()
