"""`quant=ptq` on Hugging Face models, beside ONNX Runtime's `quantize_dynamic` and NNCF's transformer mode.

Finished runs in --out are reused. python benchmarks/hub.py --sst2 sst2 --photos imagenet-photos --publish
"""

import argparse
import logging
import os
import time
from pathlib import Path

import onnx
import torch
from jobs import job_for
from publishing import PAGE, publish
from shipped import one_thread_for_sessions

from paring.cli.main import main as paring_main
from paring.graph.axes import of_size
from paring.graph.trees import map_tensors
from paring.run.baseline import dense_baseline
from paring.run.processes.process import prepare_process
from paring.scoring.scorer import evaluate
from paring.targets.onnx.runtime import Session, latencies_ms
from paring.targets.openvino.backend import import_openvino

JOBS = {
    "DistilBERT": "model.name=distilbert/distilbert-base-uncased-finetuned-sst-2-english data=table data.root={sst2} "
    "data.text=text_a data.label=label",
    "ViT-B/16": "model.name=google/vit-base-patch16-224 data=folder data.root={photos} data.batch_size=16",
}
PEERS_SAMPLES = 300  # NNCF's default


def export_plainly(model: torch.nn.Module, example, path: Path) -> None:
    """As a user of the peers would, with torch's exporter alone."""
    given = example if isinstance(example, dict) else {"pixel_values": example}
    axes = {name: dict.fromkeys(range(1 + (x.dim() == 2)), torch.export.Dim.DYNAMIC) for name, x in given.items()}
    names = list(given) if isinstance(example, dict) else ["input"]
    options = {"input_names": names, "opset_version": 18, "external_data": False, "verbose": False}
    torch.onnx.export(model, (), path, kwargs=given, dynamic_shapes=axes, **options)
    (proto := onnx.load(path)).graph.ClearField("value_info")
    onnx.save(proto, path)


def with_onnxruntime(dense: Path, feeds: list[dict], path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(dense, path, op_types_to_quantize=["MatMul", "Gemm", "Gather"])


def with_nncf(dense: Path, feeds: list[dict], path: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    onnx.save(nncf.quantize(onnx.load(dense), nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER), path)


def measure(name: str, args: argparse.Namespace) -> list[list[str]]:
    words = ["model=hf", *JOBS[name].format(**vars(args)).split(), "quant=ptq", "logger=none", "threads=1"]
    folder = args.out / name.partition("/")[0]
    if not (folder / "run/summary.json").exists() and paring_main(["train", *words, f"hydra.run.dir={folder / 'run'}"]):
        raise SystemExit(1)
    job = job_for(words)
    config, data, model = job.config, job.data, dense_baseline(job).eval()
    files = {"Float": folder / "dense.onnx", "Paring": folder / "run/model.onnx"}
    export_plainly(model, data.example, files["Float"])
    samples = [
        map_tensors(lambda _, x, index=index: x[index : index + 1], inputs)
        for inputs, labels in data.calibration(config["seed"], PEERS_SAMPLES)
        for index in range(len(labels))
    ]
    feeds = [
        {k: x.contiguous().numpy() for k, x in (s if isinstance(s, dict) else {"input": s}).items()} for s in samples
    ]
    for label, make in {"`quantize_dynamic`": with_onnxruntime, "NNCF": with_nncf}.items():
        files[label], began = folder / f"{make.__name__}.onnx", time.perf_counter()
        if not files[label].exists() and (label == "NNCF" or data.dynamic_axes):
            make(files["Float"], feeds, files[label])
            print(f"{label} took {time.perf_counter() - began:.0f} s")
    files = {label: path for label, path in files.items() if path.exists()}
    times = latencies_ms(list(files.values()), of_size(model, data.typical, 1), seconds=args.seconds)
    inputs, labels = zip(*data.in_batches_of(1).evaluation(args.split), strict=True)
    outputs, rows = {label: list(map(Session(path).predict, inputs)) for label, path in files.items()}, []
    for (label, path), taken in zip(files.items(), times, strict=True):
        scores = evaluate(job.scorer(), outputs[label], labels, outputs["Float"])
        close = ["", ""] if label == "Float" else [f"{scores['agreement']:.1%}", f"{scores['divergence']:.5f}"]
        figures = [f"{path.stat().st_size / 1e6:.1f}", f"{taken:.1f}", f"{times[0] / taken:.2f}"]
        rows.append([name * (not rows), label, f"{scores['accuracy']:.2%}", *close, *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", help="GLUE's SST-2, with the columns label and text_a")
    parser.add_argument("--photos", help="ImageNet photographs in folders named by WordNet id")
    parser.add_argument("--out", type=Path, default=Path("outputs/hub"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    one_thread_for_sessions()
    rows = [row for name in args.only for row in measure(name, args)]
    headings = ["Model", "File", "Accuracy", "Same as dense", "KL from dense", "MB", "ms", "Times faster"]
    publish("hub", headings, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()
