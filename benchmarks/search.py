"""`paring search` beside NNCF and Olive, with the same dense file, validation split and tolerance.

Finished searches in --out are reused. python benchmarks/search.py --flowers flowers --publish
"""

import argparse
import copy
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
from jobs import job_for, predictions
from lightning.pytorch.callbacks import Checkpoint
from publishing import PAGE, publish

import paring
from paring.records.searches import lineage
from paring.run.baseline import dense_baseline
from paring.run.context import RunContext
from paring.run.processes.process import prepare_process
from paring.run.shipping.files import graphs_of, write_plain
from paring.run.training.module import TrainingModule
from paring.run.training.optimization import Optimization
from paring.run.training.trainer import fit
from paring.scoring.scorer import evaluate
from paring.targets.onnx.runtime import Session, latencies_ms
from paring.targets.openvino.backend import import_openvino

FLOWERS = (
    "model=timm model.name=resnet18.a1_in1k data=folder data.root={flowers} data.image_size=96 data.flip=true "
    "baseline.epochs=4"
)
MOBILE = FLOWERS.replace("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")
EMBEDDING = (
    "task=embedding model=hf model.name=sentence-transformers/all-MiniLM-L6-v2 data=table data.root={sst2} "
    "data.text=text_a data.label=null"
)
DETECTOR = (
    "task=detection model=torchvision model.name=ssdlite320_mobilenet_v3_large model.pretrained=false data=folder "
    "data.root={bccd} data.image_size=256 data.flip=true baseline.epochs=30"
)
JOBS = {
    "latency": ("ResNet-18, flowers", FLOWERS, "latency", 2, 20),
    "size": ("ResNet-18, flowers", FLOWERS, "size", 2, 20),
    "mobile": ("MobileNetV3-Small, flowers", MOBILE, "latency", 2, 20),
    "fashion": ("`small_cnn`, Fashion-MNIST", "model=small_cnn", "latency", 2, 5),
    "text": ("DistilBERT, SST-2", f"model=hf {hub.JOBS['DistilBERT']}", "latency", 1.5, 30),
    "embedding": ("MiniLM, no labels", EMBEDDING, "latency", 15, 20),
    "detector": ("SSDLite, BCCD", DETECTOR, "latency", 2, 30),
}
"""Each job's title, words, goal, tolerance and minutes."""


def searched(words: list[str], folder: Path) -> tuple[dict, dict]:
    if not (folder / "report.html").exists():
        subprocess.run([sys.executable, "-m", "paring", "search", *words, f"hydra.run.dir={folder}"], check=True)
    return tuple(json.loads((folder / name).read_text()) for name in ("search.json", "best/summary.json"))


def row_of(file: Path, job: RunContext, dense: Path, minutes: float) -> list[str]:
    """A peer's figures, beside the `dense` file."""
    data, task = job.data, job.scorer()

    def score(file: Path, split: str) -> float:
        inputs, targets = zip(*data.evaluation(split), strict=True)
        return evaluate(task, map(Session(file).predict, inputs), targets)[task.metric.name]

    times = latencies_ms([dense, file], data.typical[:1])
    gains = times[0] / times[1], dense.stat().st_size / file.stat().st_size
    drops = (100 * (score(dense, split) - score(file, split)) for split in ("val", "test"))
    return [f"{gains[0]:.1f}", "", f"{gains[1]:.1f}", *(f"{drop:.2f}" for drop in drops), "", f"{minutes:.1f}"]


def against_int8(words: list[str], folder: Path) -> float:
    """How many times faster the winner is than the search's first file, in turns."""
    typical, files = job_for(words, folder / "peer").data.typical, ["trials/001/model.onnx", "best/model.onnx"]
    times = latencies_ms([folder / name for name in files], typical[:1] if torch.is_tensor(typical) else typical)
    return times[0] / times[1]


def with_olive(python: str, words: list[str], folder: Path, search: dict) -> list[str]:
    job, dense, work = job_for(words, folder / "peer"), folder / "trials/dense/model.onnx", folder / "olive"
    work.mkdir(exist_ok=True)
    for name, batches in (
        ("train", job.data.calibration(job.config["seed"], 300)),
        ("val", job.data.evaluation("val")),
    ):
        torch.save([torch.cat(part).contiguous() for part in zip(*batches, strict=True)], work / f"{name}.pt")
    limits, began = (str(search["max_drop"] / 100), str(round(60 * search["minutes"]))), time.perf_counter()
    subprocess.run([python, Path(__file__).with_name("olive_search.py"), dense, work, *limits], check=True)
    return ["Olive", "int8", *row_of(work / "best.onnx", job, dense, (time.perf_counter() - began) / 60)]


def with_nncf(words: list[str], folder: Path, search: dict, *, cut: bool) -> list[list[str]]:
    """With `cut`, after Torch-Pruning and a training as long as the winner's. Otherwise with its accuracy control."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    job, dense, path = job_for(words, folder / "peer"), folder / "trials/dense/model.onnx", folder / "nncf.onnx"
    data, began = job.data, time.perf_counter()
    seconds = sum(trial["train_seconds"] for trial in lineage(search, search["trials"][search["best"] - 1]))
    model = onnx.load(halved_and_trained(job, seconds) if cut else dense)
    model.opset_import[0].version = 18  # its output for opset 21 does not load

    def dataset(batches) -> nncf.Dataset:
        pairs = [pair for x, y in batches for pair in zip(x.split(1), x.split(1) if cut else y.split(1), strict=True)]
        return nncf.Dataset(pairs, lambda pair: {"input": pair[0].contiguous().numpy()})

    def accuracy(model: onnx.ModelProto, pairs) -> tuple[float, list[float]]:
        right = torch.eq(*predictions(Session(model.SerializeToString()), pairs)).double()
        return float(right.mean()), right.tolist()

    samples = dataset(data.calibration(job.config["seed"], 300))
    if cut:
        onnx.save(nncf.quantize(model, samples), path)
    else:
        control, tolerance = (dataset(data.evaluation("val")), accuracy), search["max_drop"] / 100
        onnx.save(nncf.quantize_with_accuracy_control(model, samples, *control, max_drop=tolerance), path)
    minutes, rows = (time.perf_counter() - began) / 60, []
    for label, file in {"half the channels": folder / "peer/model.onnx", "int8": path}.items():
        if file.exists():
            figures = row_of(file, job, dense, minutes)
            peer = "NNCF" if not cut else "Torch-Pruning" + ", NNCF" * (file == path)
            rows.append([peer, "half the channels + " * (cut and file == path) + label, *figures])
    return rows


def halved_and_trained(job: RunContext, seconds: float) -> Path:
    """A detector with half of each layer's channels by their L1 norms, but for the convs that give its outputs."""
    import torch_pruning as tp

    model, data, config = dense_baseline(job).eval(), job.data, job.config
    heads = [m for n, m in model.named_modules() if isinstance(m, torch.nn.Conv2d) and "head" in n and m.groups == 1]
    options = {"pruning_ratio": 0.5, "round_to": 8, "ignored_layers": heads}
    options["output_transform"] = lambda output: [output["boxes"], output["scores"]]
    tp.pruner.BasePruner(model, data.example, tp.importance.GroupMagnitudeImportance(p=1), **options).step()

    def train(model: torch.nn.Module, steps: int) -> float:
        module = TrainingModule(
            model, Optimization("adamw", 2e-3, warmup=0.03), layout=torch.channels_last, task=job.scorer(training=True)
        )
        limits, began = {"max_epochs": steps, "max_steps": steps, "limit_val_batches": 0}, time.perf_counter()
        fit(module, data, config.trainer.changed(**limits), [Checkpoint()], seed=config["seed"], checkpoint=None)
        return time.perf_counter() - began

    model.to(memory_format=torch.channels_last)
    train(model, round(seconds * 25 / train(copy.deepcopy(model), 25)))
    paring.reestimate_bn(model, [images for images, _ in data.calibration(config["seed"], 256)])
    job.folder.path.mkdir(exist_ok=True)
    return write_plain(job, graphs_of(job, model.eval())).path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowers", help="TensorFlow's flower photographs, split into class folders")
    parser.add_argument("--sst2", help="GLUE's SST-2, with the columns label and text_a")
    parser.add_argument("--bccd", help="the BCCD blood-cell images, in VOC's layout")
    parser.add_argument("--olive", help="the Python of an environment with olive-ai and onnxruntime")
    parser.add_argument("--out", type=Path, default=Path("outputs/search"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=["latency", "size", "fashion"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--minutes", type=float, help="in place of each job's own")
    parser.add_argument("--max-drop", type=float, help="the same")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(args.threads)
    rows, compared = [], set()
    for name, seed in ((name, seed) for name in args.only for seed in args.seeds):
        title, job, goal, max_drop, minutes = JOBS[name]
        words, folder = [*job.format(**vars(args)).split(), f"seed={seed}"], args.out / f"{name}-{seed}"
        settings = (
            f"search.goal={goal} search.max_drop={args.max_drop or max_drop} search.minutes={args.minutes or minutes}"
        )
        search, summary = searched([*words, *settings.split(), f"threads={args.threads}"], folder)
        best, dense, exported = search["trials"][search["best"] - 1], summary["dense"], summary["exported"]
        own, faster = [*words, f"threads={args.threads}"], dense["latency_ms"] / exported["latency_ms"]
        gains = faster, against_int8(own, folder), dense["bytes"] / exported["packed_bytes"]
        drops = f"{best['validation']['drop']:.2f}", f"{exported['drop']:.2f} ± {1.96 * exported['drop_error']:.1f}"
        spent = len(search["trials"]), f"{search['seconds'] / 60:.1f}"
        rows.append(
            [title, f"`{goal}`, seed {seed}", best["label"], *(f"{gain:.1f}" for gain in gains), *drops, *spent]
        )
        if "data=table" not in words and title not in compared:  # the other benchmarks have the peers for texts
            compared.add(title)
            rows += [[title, *row] for row in with_nncf(own, folder, search, cut=name == "detector")]
            rows += [[title, *with_olive(args.olive, own, folder, search)]] if args.olive and name != "detector" else []
    headings = [
        "Job",
        "Search",
        "Recipe",
        "Times faster",
        "Than plain int8",
        "Times smaller",
        "Points lost: validation",
        "Test",
        "Trials",
        "Minutes",
    ]
    publish("search", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
