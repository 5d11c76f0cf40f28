"""`quant=ptq` on pretrained networks, beside NNCF and ONNX Runtime's quantizer, with the same calibration images.

Finished files in --out are reused. python benchmarks/shipped.py --photos imagenet-photos --publish
"""

import argparse
import logging
import os
from functools import partial
from pathlib import Path

import onnx
import torch
from jobs import job_for
from publishing import PAGE, publish

from paring.cli.main import main as paring_main
from paring.run.baseline import dense_baseline
from paring.run.method_context import context_for
from paring.run.processes.process import prepare_process
from paring.scoring.scorer import evaluate
from paring.targets.onnx.runtime import latencies_ms
from paring.targets.openvino.backend import import_openvino

FAMILIES = {
    "ResNet-18": "resnet18.a1_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3-Small": "mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "DeiT-Tiny": "deit_tiny_patch16_224.fb_in1k",
}
IN_OPENVINO = ("ResNet-18",)
JOBS = [*FAMILIES, *(f"{name}, OpenVINO" for name in IN_OPENVINO)]
WITH_ATTENTION = ("DeiT-Tiny",)
HEADINGS = ["Model", "Dense accuracy", "Accuracy", "KL", "Times faster", "Times smaller", "NNCF: KL", "Times faster",
            "`quantize_static`: KL", "Times faster"]  # fmt: skip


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


def with_nncf(dense: Path, feeds: list[dict], path: Path, *, attention: bool = False) -> None:
    """Default settings but for the sample's size, and its transformer mode for a model with `attention`."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import_openvino()
    import nncf

    nncf.set_log_level(logging.ERROR)
    kind = nncf.ModelType.TRANSFORMER if attention else None
    onnx.save(nncf.quantize(onnx.load(dense), nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), path)


def export_plainly(model: torch.nn.Module, example: torch.Tensor, path: Path) -> None:
    """As a user of the peers would, with torch's exporter alone. NNCF's output for later opsets does not load."""
    options = {"input_names": ["input"], "opset_version": 18, "external_data": False, "verbose": False}
    torch.onnx.export(model, (example[:1],), path, **options)


def measure(name: str, args: argparse.Namespace) -> list[str]:
    family, _, runtime = name.partition(", ")
    words = f"model=timm model.name={FAMILIES[family]} data=folder data.root={args.photos} quant=ptq logger=none"
    words = [*words.split(), "threads=1", f"target={runtime.lower() or 'cpu'}", *args.overrides]
    folder = args.out / name.replace(", ", "-")
    if not (folder / "run/summary.json").exists() and paring_main(["train", *words, f"hydra.run.dir={folder / 'run'}"]):
        raise SystemExit(1)
    job = job_for(words)
    files = {"Float": folder / "dense.onnx", "Paring": folder / "run/model.onnx"}
    if not files["Float"].exists():
        export_plainly(dense_baseline(job).eval(), job.data.example, files["Float"])
    feeds = [{"input": image[None].contiguous().numpy()} for batch in context_for(job).inputs for image in batch]
    peers = {"NNCF": partial(with_nncf, attention=family in WITH_ATTENTION)}
    peers |= {} if runtime else {"quantize_static": with_onnxruntime}
    for label, make in peers.items():
        try:
            if not (path := folder / f"{label}.onnx").exists():
                make(files["Float"], feeds, path)
            job.backend.open_graph(path)
            files[label] = path
        except Exception as error:
            print(f"{label} fails on {name}: {error!r:.200}")

    images, labels = zip(*job.data.in_batches_of(1).evaluation(args.split), strict=True)
    times = latencies_ms(list(files.values()), images[0], seconds=args.seconds, open_file=job.backend.open_graph)
    outputs = {label: list(map(job.backend.open_graph(path), images)) for label, path in files.items()}
    scores = {label: evaluate(job.scorer(), outputs[label], labels, outputs["Float"]) for label in files}
    cells = {
        label: [f"{scores[label]['divergence']:.4f}", f"{times[0] / ms:.2f}"]
        for label, ms in zip(files, times, strict=True)
    }
    smaller = files["Float"].stat().st_size / files["Paring"].stat().st_size
    row = [
        name,
        *(f"{scores[label]['accuracy']:.1%}" for label in ("Float", "Paring")),
        *cells["Paring"],
        f"{smaller:.1f}",
    ]
    for label in ("NNCF", "quantize_static"):
        row += cells.get(label, ["fails" if label in peers else "", ""])
    print(" | ".join(row), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="ImageNet photographs in folders named by WordNet id")
    parser.add_argument("--out", type=Path, default=Path("outputs/shipped"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--seconds", type=float, default=5, help="of timing, for each model")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    prepare_process()
    torch.set_num_threads(1)
    one_thread_for_sessions()
    publish("shipped", HEADINGS, [measure(name, args) for name in args.only], PAGE if args.publish else None)


if __name__ == "__main__":
    main()
