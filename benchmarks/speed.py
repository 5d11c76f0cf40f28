"""The speed of a training step and of a sensitivity scan, beside peers that take turns in the same process.

python benchmarks/speed.py --data cifar10-jpeg --weights resnet20-reference.safetensors --publish
"""

import argparse

import step_speed
import torch
from publishing import PAGE, publish
from reference import Reference, add_arguments
from timing import interleaved, milliseconds, ratio, verdict
from torch import nn
from torch.nn.utils import prune

import paring
from paring.graph.inputs import Batch
from paring.run.processes.process import prepare_process, quiet_libraries

SPARSITIES = (0.5, 0.7, 0.9)
IMAGES = 1000


@torch.no_grad()
def plain_scan(model: nn.Module, batches: list[Batch]) -> list[int]:
    """Prune each layer alone to each sparsity, and return the number of right answers each time."""
    counts = []
    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        original = layer.weight.clone()
        for sparsity in SPARSITIES:
            layer.weight.mul_(prune.L1Unstructured(sparsity).compute_mask(original, torch.ones_like(original)))
            counts.append(sum(int((model(x.contiguous()).argmax(1) == y).sum()) for x, y in batches))
            layer.weight.copy_(original)
    return counts


def paring_scan(model: nn.Module, batches: list[Batch]) -> list[int]:
    table = paring.Scanner(model, batches).scan(paring.probes_for("unstructured", SPARSITIES), whole_model=False)
    return [round(IMAGES * point["accuracy"]) for curve in table["layers"].values() for point in curve]


def scan_row(args: argparse.Namespace) -> tuple[str, str, str, str]:
    reference = Reference(args)
    model, batches = reference.model(), reference.validation(IMAGES)
    plain_counts, our_counts = [], []
    scans = {
        "plain": lambda: plain_counts.extend(plain_scan(model, batches)),
        "ours": lambda: our_counts.extend(paring_scan(model, batches)),
    }
    times = interleaved(scans, args.scan_rounds, warmup=0)
    if plain_counts != our_counts:
        raise SystemExit(f"the scans disagree: {plain_counts} against {our_counts}")
    return (
        "Sensitivity scan, ResNet-20",
        milliseconds(times["ours"]),
        f"a plain loop: {milliseconds(times['plain'])}",
        verdict(ratio(times["plain"], times["ours"])),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--scan-rounds", type=int, default=2)
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    with quiet_libraries():
        rows = [*step_speed.rows(args.rounds), scan_row(args)]
    publish("speed", ["Work", "Paring", "Peer", "Result"], rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
