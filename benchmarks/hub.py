"""`quant=ptq` on DistilBERT, beside ONNX Runtime's `quantize_dynamic` and NNCF's transformer mode.

Finished files in --out are reused. python benchmarks/hub.py --sst2 sst2 --publish
"""

import argparse
from pathlib import Path

import onnx
import torch
from jobs import job_for
from publishing import PAGE, publish
from shipped import one_thread_for_sessions, with_nncf

from paring.cli.main import main as paring_main
from paring.graph.axes import of_size
from paring.run.baseline import dense_baseline
from paring.run.context import RunContext
from paring.run.processes.process import prepare_process
from paring.scoring.scorer import evaluate
from paring.targets.onnx.runtime import Session, latencies_ms

JOB = (
    "model=hf model.name=distilbert/distilbert-base-uncased-finetuned-sst-2-english data=table data.text=text_a "
    "data.label=label quant=ptq logger=none threads=1"
)
NNCF_SAMPLES = 300  # its default


def export_plainly(model: torch.nn.Module, example: dict, path: Path) -> None:
    """Export as a user of the peers would, with torch's exporter alone."""
    axes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in example}
    options = {"input_names": list(example), "opset_version": 18, "external_data": False, "verbose": False}
    torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=axes, **options)
    proto = onnx.load(path)
    proto.graph.ClearField("value_info")  # ONNX Runtime's quantizer infers the shapes itself
    onnx.save(proto, path)


def peers_files(job: RunContext, dense: Path) -> dict[str, Path]:
    from onnxruntime import quantization

    dynamic, nncf = dense.with_name("with_onnxruntime.onnx"), dense.with_name("with_nncf.onnx")
    if not dynamic.exists():
        quantization.quantize_dynamic(dense, dynamic, op_types_to_quantize=["MatMul", "Gemm", "Gather"])
    if not nncf.exists():
        feeds = [
            {name: x[index : index + 1].contiguous().numpy() for name, x in inputs.items()}
            for inputs, labels in job.data.calibration(job.config.seed, NNCF_SAMPLES)
            for index in range(len(labels))
        ]
        with_nncf(dense, feeds, nncf, attention=True)
    return {"`quantize_dynamic`": dynamic, "NNCF": nncf}


def measure(args: argparse.Namespace) -> list[list[str]]:
    words = [*JOB.split(), f"data.root={args.sst2}"]
    run, dense = args.out / "run", args.out / "dense.onnx"
    if not (run / "summary.json").exists() and paring_main(["train", *words, f"hydra.run.dir={run}"]):
        raise SystemExit(1)
    job = job_for(words)
    model = dense_baseline(job).eval()
    if not dense.exists():
        export_plainly(model, job.data.example, dense)
    files = {"Float": dense, "Paring": run / "model.onnx", **peers_files(job, dense)}

    times = latencies_ms(list(files.values()), of_size(model, job.data.typical, 1), seconds=args.seconds)
    inputs, labels = zip(*job.data.in_batches_of(1).evaluation("test"), strict=True)
    outputs = {label: list(map(Session(path).predict, inputs)) for label, path in files.items()}
    rows = []
    for (label, path), ms in zip(files.items(), times, strict=True):
        scores = evaluate(job.scorer(), outputs[label], labels, outputs["Float"])
        closeness = ["", ""] if label == "Float" else [f"{scores['agreement']:.1%}", f"{scores['divergence']:.4f}"]
        megabytes = path.stat().st_size / 1e6
        rows.append([label, f"{scores['accuracy']:.2%}", *closeness, f"{megabytes:.1f}", f"{times[0] / ms:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", required=True, help="GLUE's SST-2, with the columns label and text_a")
    parser.add_argument("--out", type=Path, default=Path("outputs/hub"))
    parser.add_argument("--seconds", type=float, default=10, help="of timing")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    one_thread_for_sessions()
    headings = ["File", "Accuracy", "Same answer as dense", "KL", "MB", "Times faster"]
    publish("hub", headings, measure(args), PAGE if args.publish else None)


if __name__ == "__main__":
    main()
