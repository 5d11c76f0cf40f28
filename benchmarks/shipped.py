"""`quant=ptq` beside ONNX Runtime's and NNCF's quantizers: the same dense file, calibration images and thread.

python benchmarks/shipped.py --photos imagenet-photos --flowers flowers --publish
"""

import argparse
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from jobs import job_for
from publishing import PAGE, publish

import paring
from paring.callbacks.order import begin, finish
from paring.graph.layouts import faster_layout
from paring.run.baseline import dense_baseline
from paring.run.contexts import context_for
from paring.run.methods import build_methods
from paring.run.processes.process import prepare_process
from paring.targets.onnx.openvino import import_openvino
from paring.targets.onnx.runtime import latencies_ms
from paring.tasks.task import evaluate

SMALL = "model=torchvision model.pretrained=false model.head=new data.image_size=96 baseline.epochs=12"
JOBS = {
    "resnet18": ("photos", "model=timm model.name=resnet18.a1_in1k"),
    "resnet18_openvino": ("photos", "model=timm model.name=resnet18.a1_in1k target=openvino"),
    "mobilenet_v3_small": ("flowers", f"{SMALL} model.name=mobilenet_v3_small"),
    "efficientnet_b0": ("flowers", f"{SMALL} model.name=efficientnet_b0"),
}


def one_thread_for_sessions() -> None:
    """The peers open ONNX Runtime sessions that take every core, and have no setting for it."""
    import onnxruntime

    open_session = onnxruntime.InferenceSession.__init__

    def on_one_thread(session, model, sess_options=None, *args, **kwargs) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        open_session(session, model, options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = on_one_thread


def with_onnxruntime(dense: Path, feeds: list[dict], path: Path) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> dict | None:
            return next(self.remaining, None)

    # Its fastest setting. `reduce_range` keeps it right without VNNI, as 7 bits do for Paring.
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(dense, path, Reader(), per_channel=True, reduce_range=True, **types)


def with_nncf(dense: Path, feeds: list[dict], path: Path) -> None:
    """Default settings but for the sample's size."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = onnx.load(dense)
    model.opset_import[0].version = 18  # its output for opset 21 does not load; these operators are the same in both
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds)), path)


def measure(name: str, args: argparse.Namespace) -> list[list[str]]:
    source, words = JOBS[name]
    overrides = [
        *words.split(),
        "data=folder",
        "data.flip=true",
        f"data.root={getattr(args, source)}",
        "quant=ptq",
        *args.overrides,
    ]
    job = job_for(overrides, folder := args.out / name)
    config, data, target, model, context = (
        job.config,
        job.data,
        job.target,
        dense_baseline(job).eval(),
        context_for(job),
    )
    paring.export_onnx(model, context.example, dense := folder / "dense.onnx")
    feeds = [{"input": image[None].contiguous().numpy()} for batch in context.inputs for image in batch]

    def with_paring(dense: Path, feeds: list[dict], path: Path) -> None:
        faster_layout(model, data.example)
        begin(methods := build_methods(config), model, context)
        finish(methods)
        paring.export_onnx(model, context.example, path)

    makers: dict[str, Callable] = {"Paring": with_paring, "NNCF": with_nncf}
    makers |= {"`quantize_static`": with_onnxruntime} if config["target"] == "cpu" else {}
    files, seconds = {"Float": dense}, {}
    for label, make in makers.items():
        files[label], began = folder / f"{make.__name__}.onnx", time.perf_counter()
        make(dense, feeds, files[label])
        seconds[label] = f"{time.perf_counter() - began:.0f}"
    if packed := paring.export_packed(files["Paring"], context.example):
        files = {"Float": dense, "Paring": files["Paring"], "Paring, packed": packed, **files}
    times = latencies_ms(list(files.values()), context.example[:1], seconds=args.seconds, open_file=target.open)
    images, labels = zip(*data.evaluation(args.split), strict=True)
    outputs = {label: list(map(target.open(path), images)) for label, path in files.items()}
    rows = []
    for (label, path), taken in zip(files.items(), times, strict=True):
        scores = evaluate(job.task(), outputs[label], labels, outputs["Float"])
        close = ["", ""] if label == "Float" else [f"{scores['agreement']:.1%}", f"{scores['divergence']:.5f}"]
        figures = [f"{path.stat().st_size / 1e6:.2f}", f"{taken:.2f}", seconds.get(label, "")]
        rows.append([f"`{name}`" * (not rows), label, f"{scores['accuracy']:.1%}", *close, *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="ImageNet photographs in folders named by WordNet id")
    parser.add_argument("--flowers", help="TensorFlow's flower photographs as a class folder")
    parser.add_argument("--out", type=Path, default=Path("outputs/shipped"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    one_thread_for_sessions()
    rows = [row for name in args.only for row in measure(name, args)]
    headings = ["Model", "File", "Accuracy", "Same as dense", "KL from dense", "MB", "ms", "Seconds to make"]
    publish("shipped", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
