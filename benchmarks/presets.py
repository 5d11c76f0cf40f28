"""The cifar10_* presets beside their peers. Finished runs in --out are reused, so it can be interrupted.

python benchmarks/presets.py --data cifar10-jpeg --weights resnet20-reference.safetensors --publish
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from jobs import predictions
from lightning.pytorch.callbacks import Checkpoint
from peers import PEERS
from publishing import PAGE, publish
from reference import Reference, add_arguments

import paring
from paring.run.processes.process import prepare_process, quiet_libraries
from paring.run.training.module import TrainingModule
from paring.run.training.optimization import Optimization
from paring.run.training.trainer import fit
from paring.system.files import write_json


def run_preset(overrides: list[str], folder: Path) -> dict:
    clock = folder / "cpu_seconds.json"
    if not clock.exists():
        before = sum(os.times()[2:4])
        command = [
            sys.executable,
            "-m",
            "paring",
            "train",
            *overrides,
            "logger=none",
            f"hydra.run.dir={folder}",
        ]
        subprocess.run(command, check=True)
        write_json(clock, sum(os.times()[2:4]) - before)
    return {**json.loads((folder / "summary.json").read_text()), "cpu_seconds": json.loads(clock.read_text())}


def run_peer(name: str, args: argparse.Namespace, rate: float) -> dict:
    if (result := args.out / f"{name}-peer-{rate}.json").exists():
        return json.loads(result.read_text())
    torch.set_num_threads(args.threads)
    began, reference = time.process_time(), Reference(args, f"experiment={name}")
    config, data, dense = reference.config, reference.data, reference.model()
    epochs = config["trainer"]["max_epochs"]
    images = torch.cat([batch[0] for batch in data.calibration(0, config["calibration"]["samples"])])
    model, callbacks = PEERS[name][1](dense, images, epochs)
    # torch.ao is faster in NCHW, and torch's pruning cannot rank channels-last weights.
    layout = torch.contiguous_format if name in ("cifar10_2to4_int8", "cifar10_sparse_90") else torch.channels_last
    if epochs:
        task = TrainingModule(
            model.to(memory_format=layout), Optimization(**{**config["optim"], "lr": rate}), layout=layout
        )
        settings = config.trainer.changed(limit_val_batches=0)
        fit(task, data, settings, [*callbacks, Checkpoint()], seed=config["seed"], checkpoint=None)
    if name == "cifar10_half_macs":  # as Paring does after a cut
        paring.reestimate_bn(model, images.split(128))
    model.eval().apply(torch.ao.quantization.disable_observer)
    scores = {
        split: float(torch.eq(*predictions(model, data.evaluation(split))).double().mean()) for split in ("val", "test")
    }
    write_json(result, {**scores, "lr": rate, "cpu_seconds": time.process_time() - began})
    return json.loads(result.read_text())


def row(name: str, ours: dict, peer: dict) -> list[str]:
    dense, exported = ours["dense"], ours["exported"]
    return [
        f"`{name}`",
        ours["config"]["trainer"]["max_epochs"],
        f"**{exported['accuracy']:.2%}**",
        f"{dense['bytes'] / exported['packed_bytes']:.1f}",
        f"{dense['latency_ms'] / exported['latency_ms']:.2f}",
        f"{ours['cpu_seconds']:.0f}",
        PEERS[name][0],
        f"{peer['test']:.2%}",
        f"{peer['cpu_seconds']:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("outputs/presets"))
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--side", choices=("both", "paring", "peers"), default="both")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    prepare_process()
    rows = []
    for name in args.only:
        overrides = [
            f"experiment={name}",
            f"data.root={args.data}",
            f"weights={args.weights}",
            f"threads={args.threads}",
        ]
        ours = run_preset(overrides, args.out / name) if args.side != "peers" else None
        with quiet_libraries():
            rates = PEERS[name][2] if args.side != "paring" else ()
            tries = [run_peer(name, args, rate) for rate in rates]
        if ours and tries:
            rows.append(row(name, ours, max(tries, key=lambda result: result["val"])))
    headings = [
        "`experiment=`",
        "Epochs",
        "Accuracy",
        "Times smaller",
        "Times faster",
        "CPU seconds",
        "Peer",
        "Accuracy",
        "CPU seconds",
    ]
    publish("presets", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
