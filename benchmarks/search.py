"""`paring search` beside NNCF's quantization with accuracy control, with the same dense file, data and tolerance.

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

import onnx
import torch
from jobs import job_for, predictions
from publishing import PAGE, publish
from shipped import one_thread_for_sessions

from paring.run.context import RunContext
from paring.run.processes.process import prepare_process
from paring.targets.onnx.runtime import Session, latencies_ms
from paring.targets.openvino.backend import import_openvino

JOB = "model=timm model.name=resnet18.a1_in1k data=folder data.image_size=96 data.flip=true baseline.epochs=4 threads=1"
MAX_DROP = 2  # points of accuracy
NNCF_SAMPLES = 300  # its default
HEADINGS = ["Tool", "Recipe", "Times faster", "Times smaller", "Points lost: validation", "Test", "Minutes"]


def search_row(job: RunContext, folder: Path) -> list[str]:
    search = json.loads((folder / "search.json").read_text())
    summary = json.loads((folder / "best/summary.json").read_text())
    winner, exported = search["trials"][search["best"] - 1], summary["exported"]
    return [
        f"Paring, seed {job.config.seed}",
        winner["label"],
        *gains_of(folder / "best/model.onnx", folder / "trials/dense/model.onnx", job),
        f"{winner['validation']['drop']:z.2f}",
        f"{exported['drop']:z.2f} ± {1.96 * exported['drop_error']:.1f}",
        f"{search['seconds'] / 60:.1f}",
    ]


def gains_of(file: Path, dense: Path, job: RunContext) -> list[str]:
    """Return how many times faster and smaller the file is than the dense one. The two are timed in turns."""
    dense_ms, ms = latencies_ms([dense, file], job.data.typical[:1])
    return [f"{dense_ms / ms:.1f}", f"{dense.stat().st_size / file.stat().st_size:.1f}"]


def quantize_with_nncf(job: RunContext, dense: Path, path: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)

    def dataset(batches) -> nncf.Dataset:
        samples = [sample for x, y in batches for sample in zip(x.split(1), y.split(1), strict=True)]
        return nncf.Dataset(samples, lambda sample: {"input": sample[0].contiguous().numpy()})

    def accuracy(model: onnx.ModelProto, samples) -> tuple[float, list[float]]:
        is_right = torch.eq(*predictions(Session(model.SerializeToString()), samples)).double()
        return float(is_right.mean()), is_right.tolist()

    model = onnx.load(dense)
    model.opset_import[0].version = 18  # its output for opset 21 does not load
    calibration = dataset(job.data.calibration(job.config.seed, NNCF_SAMPLES))
    validation = dataset(job.data.evaluation("val"))
    quantized = nncf.quantize_with_accuracy_control(model, calibration, validation, accuracy, max_drop=MAX_DROP / 100)
    onnx.save(quantized, path)


def nncf_row(job: RunContext, folder: Path) -> list[str]:
    dense, file = folder / "trials/dense/model.onnx", folder / "nncf.onnx"
    began = time.perf_counter()
    quantize_with_nncf(job, dense, file)
    minutes = (time.perf_counter() - began) / 60

    def points(path: Path, split: str) -> float:
        return 100 * float(torch.eq(*predictions(Session(path), job.data.evaluation(split))).double().mean())

    drops = [f"{points(dense, split) - points(file, split):z.2f}" for split in ("val", "test")]
    return [f"NNCF, seed {job.config.seed}", "int8", *gains_of(file, dense, job), *drops, f"{minutes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowers", required=True, help="TensorFlow's flower photographs, split into class folders")
    parser.add_argument("--out", type=Path, default=Path("outputs/search"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    one_thread_for_sessions()
    ours, theirs = [], []
    for seed in args.seeds:
        words = [*JOB.split(), f"data.root={args.flowers}", f"seed={seed}"]
        folder = args.out / f"latency-{seed}"
        if not (folder / "report.html").exists():
            settings = [f"search.max_drop={MAX_DROP}", f"search.minutes={args.minutes}", f"hydra.run.dir={folder}"]
            subprocess.run([sys.executable, "-m", "paring", "search", *words, *settings], check=True)
        job = job_for(words, folder / "peer")
        ours.append(search_row(job, folder))
        theirs.append(nncf_row(job, folder))
    publish("search", HEADINGS, ours + theirs, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
