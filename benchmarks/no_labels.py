"""int8 files of detectors, an embedding and a tagger, made without labels, beside ONNX Runtime's and NNCF's.

Finished runs in --out are reused. python benchmarks/no_labels.py --data DIR --publish, where DIR has sst2,
wikitext-2-raw, imagenet-photos and fastestdet.
"""

import argparse
import csv
import json
import logging
import os
import re
import shutil
import sys
from pathlib import Path

import onnx
import torch
from jobs import job_for
from onnxruntime import quantization
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from PIL import Image
from publishing import PAGE, publish
from shipped import one_thread_for_sessions
from torchvision.transforms.functional import to_tensor

import paring
from paring.cli.main import main as paring_main
from paring.config.schema import PluginConfig
from paring.graph.axes import of_size
from paring.graph.trees import Targets
from paring.run.baseline import dense_baseline
from paring.run.shipping.files import dense_artifact
from paring.scoring.scorer import evaluate
from paring.targets.onnx.runtime import Session, latencies_ms
from paring.tasks.choice import scorer_for

JOBS = {
    "MiniLM": "task=embedding model.name=sentence-transformers/all-MiniLM-L6-v2 data=table data.root={out}/sst2",
    "BERT-NER": "model.name=dslim/bert-base-NER data=table data.root={out}/wiki data.label=null",
    "DETR-R50": "model.name=facebook/detr-resnet-50 data=folder data.root={out}/photos data.image_size=384 "
    "calibration.samples=64",
}
PRODUCTS = ["Conv", "MatMul", "Gemm"]


def write_data(data: Path, out: Path) -> None:
    """SST-2's dev sentences, WikiText-2's sentences and the first photographs are the test splits."""

    def sentences(name: str) -> list[str]:
        found = re.split(r"(?<= \.) |\n", (data / "wikitext-2-raw" / name).read_text("utf-8"))
        return [text.strip() for text in found if 8 < len(text.split()) < 50][::3]

    def reviews(name: str) -> list[str]:
        return [line.split("\t")[1] for line in (data / "sst2" / name).read_text("utf-8").splitlines()[1:]]

    texts = {"sst2/train": reviews("train.tsv")[:4000], "sst2/test": reviews("dev.tsv")}
    texts |= {"wiki/train": sentences("wiki.valid.raw")[:1200], "wiki/test": sentences("wiki.test.raw")[:600]}
    for name, lines in texts.items():
        (path := out / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([line] for line in ("text", *lines))
    for split, count in {"train": 64, "val": 8, "test": 100}.items():
        (out / "photos" / split).mkdir(parents=True, exist_ok=True)
        for path in photographs(data, split)[:count]:
            shutil.copy(path, out / "photos" / split)


def photographs(data: Path, split: str) -> list[Path]:
    return sorted((data / "imagenet-photos" / split).glob("*/*"))


def peers_files(dense: Path, images: torch.Tensor | None, folder: Path) -> dict[str, Path]:
    """From the float file that Paring times. `images` calibrate; without any, activations are scaled as they come."""
    (proto := onnx.load(dense)).graph.ClearField("value_info")
    if images is None:
        if not (path := folder / "dynamic.onnx").exists():
            options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": [*PRODUCTS[1:], "Gather"]}
            quantization.quantize_dynamic(proto, path, **options)
        return {"`quantize_dynamic`": path}
    feeds = [{proto.graph.input[0].name: x[None].contiguous().numpy()} for x in images]
    if not (theirs := folder / "nncf.onnx").exists():
        os.environ["NNCF_CI"] = "1"  # no telemetry
        import nncf

        nncf.set_log_level(logging.ERROR)
        onnx.save(nncf.quantize(onnx.load(dense), nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER), theirs)
    if not (path := folder / "static.onnx").exists():
        remaining = iter(feeds)
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(remaining, None)})
        options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(dense, path, reader(), op_types_to_quantize=PRODUCTS, **options)
    return {"`quantize_static`": path, "NNCF": theirs}


def loads(path: Path) -> bool:
    try:
        Session(path)
    except Fail:
        return False
    return True


def by_name(name: str, args: argparse.Namespace) -> list[list[str]]:
    words = ["model=hf", *JOBS[name].format(out=args.out).split(), "quant=ptq", "logger=none", "threads=1"]
    run = args.out / name / "run"
    if not (run / "summary.json").exists() and paring_main(["train", *words, f"hydra.run.dir={run}"]):
        raise SystemExit(1)
    job, summary = job_for(words), json.loads((run / "summary.json").read_text())
    model, data, task = dense_baseline(job).eval(), job.data, job.scorer()
    images = None if isinstance(data.example, dict) else torch.cat([x for x, _ in data.calibration(0, 64)])
    peers = peers_files(dense := dense_artifact(job, model).path, images, run.parent)
    broken = [label for label, path in peers.items() if not loads(path)]
    peers = {label: path for label, path in peers.items() if label not in broken}
    files, scores = {"Paring": run / "model.onnx", **peers}, [summary["exported"]]
    for path in peers.values():
        inputs, targets = zip(*data.evaluation("test"), strict=True)
        scores.append(evaluate(task, map(Session(path).predict, inputs), targets))
    times = latencies_ms([dense, *files.values()], of_size(model, data.typical, 1), seconds=10)
    return [
        [
            f"{name}: {task.metric.heading}" * (label == "Paring"),
            label,
            f"{100 * own[task.metric.name]:.1f}" + (f", cosine {own['cosine']:.4f}" if "cosine" in own else ""),
            f"{path.stat().st_size / 1e6:.1f}",
            f"{times[0] / taken:.2f}",
        ]
        for (label, path), own, taken in zip(files.items(), scores, times[1:], strict=True)
    ] + [["", label, "ONNX Runtime does not load it", "", ""] for label in broken]


def fastestdet_boxes(raw: torch.Tensor) -> dict[str, torch.Tensor]:
    """From [batch, objectness and 4 box values and 80 classes, 22, 22] to boxes as shares, and scores."""
    cells, raw = torch.cartesian_prod(torch.arange(22), torch.arange(22)).flip(1), raw.flatten(2).mT
    centres, halves = (raw[..., 1:3].tanh() + cells) / 22, raw[..., 3:5].sigmoid() / 2
    return {
        "boxes": torch.cat([centres - halves, centres + halves], 2),
        "scores": raw[..., :1] ** 0.6 * raw[..., 5:] ** 0.4,
    }


def fastestdet(_: str, args: argparse.Namespace) -> list[list[str]]:
    """In one call, with no decoding given. The truth is the dense model's boxes above 0.65, against those above 0.3."""
    sys.path.insert(0, str(home := args.data / "fastestdet"))
    from module.detector import Detector

    (model := Detector(80, True).eval()).load_state_dict(torch.load(home / "weights.pth", "cpu"))
    train, test = (
        torch.stack([to_tensor(Image.open(path).convert("RGB").resize((352, 352), 2)).flip(0) for path in paths])
        for paths in (photographs(args.data, "train"), photographs(args.data, "test")[:200])
    )
    nms = {"iou": 0.45, "size": [352, 352], "best_only": True, "candidates": 484, "most": 100}
    sure, task = (
        scorer_for(PluginConfig(kind="detection", suppression=nms | {"least_score": s}), ()) for s in (0.65, 0.3)
    )
    with torch.no_grad():
        found = [one for x in test.split(20) for one in sure.detections(fastestdet_boxes(model(x)))]
    truths = [
        Targets({"truths": [one | {"kinds": 0 * one["labels"], "size": torch.tensor([352] * 2)}]}, 1) for one in found
    ]
    rows = []
    for recipe in ("quant=ptq", "quant=qat"):
        result = paring.compress(
            model, train, f"{recipe} logger=none threads=1", out=args.out / f"FastestDet-{recipe[6:]}"
        )
        outputs = (fastestdet_boxes(*raw.values()) for raw in map(Session(result.path).predict, test.split(1)))
        speedup = result.summary["dense"]["latency_ms"] / result.summary["exported"]["latency_ms"]
        figures = f"{100 * evaluate(task, outputs, truths)['map']:.1f}", f"{result.path.stat().st_size / 1e6:.1f}"
        rows.append(["FastestDet: mAP" * (not rows), f"Paring, `{recipe}`", *figures, f"{speedup:.2f}"])
    return rows


def main() -> None:
    jobs = dict.fromkeys(JOBS, by_name) | {"FastestDet": fastestdet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("outputs/no_labels"))
    parser.add_argument("--only", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    torch.set_num_threads(1)
    one_thread_for_sessions()
    write_data(args.data, args.out)
    rows = [row for name in args.only for row in jobs[name](name, args)]
    headings = ["Model and score", "File", "Against dense", "MB", "Times faster"]
    publish("no_labels", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
