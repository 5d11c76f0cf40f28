"""`paring search` beside NNCF's accuracy control, with the same dense file, validation split and tolerance.

Finished searches in --out are reused. python benchmarks/search.py --flowers flowers --publish
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import hub
import onnx
import torch
from publishing import PAGE, publish

from paring.cli.composition import Request, config_for
from paring.reports.terminal import Bars
from paring.run.loading import load_data
from paring.run.processes.process import prepare_process
from paring.targets.onnx.openvino import import_openvino
from paring.targets.onnx.runtime import Session, latencies_ms
from paring.tasks.classification.accuracy import predictions

FLOWERS = (
    "model=timm model.name=resnet18.a1_in1k data=folder data.root={flowers} data.image_size=96 data.flip=true "
    "baseline.epochs=4"
)
JOBS = {
    "latency": ("ResNet-18, flowers", FLOWERS, "latency"),
    "size": ("ResNet-18, flowers", FLOWERS, "size"),
    "fashion": ("`small_cnn`, Fashion-MNIST", "model=small_cnn", "latency"),
    "text": ("DistilBERT, SST-2", f"model=hf {hub.JOBS['DistilBERT']} data.val_from=train", "latency"),
}


def searched(words: list[str], folder: Path) -> tuple[dict, dict]:
    if not (folder / "report.html").exists():
        subprocess.run([sys.executable, "-m", "paring", "search", *words, f"hydra.run.dir={folder}"], check=True)
    return tuple(json.loads((folder / name).read_text()) for name in ("search.json", "best/summary.json"))


def with_nncf(words: list[str], folder: Path, max_drop: float) -> list[str]:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    config, dense, path = config_for(Request("train", words)), folder / "trials/dense/model.onnx", folder / "nncf.onnx"
    data, model, began = load_data(config, Bars(enabled=False)), onnx.load(dense), time.perf_counter()
    model.opset_import[0].version = 18  # its output for opset 21 does not load

    def dataset(batches) -> nncf.Dataset:
        pairs = [pair for x, y in batches for pair in zip(x.split(1), y.split(1), strict=True)]
        return nncf.Dataset(pairs, lambda pair: {"input": pair[0].contiguous().numpy()})

    def accuracy(model: onnx.ModelProto, pairs) -> tuple[float, list[float]]:
        right = torch.eq(*predictions(Session(model.SerializeToString()), pairs)).double()
        return float(right.mean()), right.tolist()

    sets = dataset(data.calibration(config["seed"], 300)), dataset(data.evaluation("val"))
    onnx.save(nncf.quantize_with_accuracy_control(model, *sets, accuracy, max_drop=max_drop / 100), path)
    seconds, times = time.perf_counter() - began, latencies_ms([dense, path], next(data.evaluation("val"))[0][:1])
    drops = [
        100
        * sum(
            sign * float(torch.eq(*predictions(Session(file), data.evaluation(split))).double().mean())
            for sign, file in ((1, dense), (-1, path))
        )
        for split in ("val", "test")
    ]
    gains = times[0] / times[1], dense.stat().st_size / path.stat().st_size
    return ["int8", *(f"{gain:.1f}" for gain in gains), *(f"{drop:.2f}" for drop in drops), "", f"{seconds / 60:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowers", help="TensorFlow's flower photographs, split into class folders")
    parser.add_argument("--sst2", help="GLUE's SST-2, with the columns label and text_a")
    parser.add_argument("--out", type=Path, default=Path("outputs/search"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=["latency", "size", "fashion"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--max-drop", type=float, default=2)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(args.threads)
    rows, peers = [], {}
    for name, seed in ((name, seed) for name in args.only for seed in args.seeds):
        title, job, goal = JOBS[name]
        words, folder = [*job.format(**vars(args)).split(), f"seed={seed}"], args.out / f"{name}-{seed}"
        settings = f"search.goal={goal} search.max_drop={args.max_drop} search.minutes={args.minutes}"
        search, summary = searched([*words, *settings.split(), f"threads={args.threads}"], folder)
        best, dense, exported = search["trials"][search["best"] - 1], summary["dense"], summary["exported"]
        gains = dense["latency_ms"] / exported["latency_ms"], dense["bytes"] / exported["packed_bytes"]
        drops = f"{best['validation']['drop']:.2f}", f"{exported['drop']:.2f} ± {1.96 * exported['drop_error']:.1f}"
        spent = len(search["trials"]), f"{search['seconds'] / 60:.1f}"
        rows.append(
            [title, f"`{goal}`, seed {seed}", best["label"], *(f"{gain:.1f}" for gain in gains), *drops, *spent]
        )
        if name != "text":  # hub.py has NNCF's file of that job
            peers.setdefault(title, (words, folder, args.max_drop))
    rows += [[title, "NNCF", *with_nncf(*job)] for title, job in peers.items()]
    headings = [
        "Job",
        "Search",
        "Recipe",
        "Times faster",
        "Times smaller",
        "Points lost: validation",
        "Test",
        "Trials",
        "Minutes",
    ]
    publish("search", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
