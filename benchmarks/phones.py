"""`target=executorch` beside ExecuTorch's own quantizer and torchao's, in one process, at batch 1 on one thread.

Finished files in --out are reused. python benchmarks/phones.py --photos imagenet-photos --sst2 sst2 --publish
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import torch
from jobs import job_for
from publishing import PAGE, publish
from timing import interleaved, ratio

from paring.cli.main import main as paring_main
from paring.graph.calls import placed
from paring.graph.trees import tensor_list
from paring.run.baseline import dense_baseline
from paring.run.method_context import context_for
from paring.run.processes.process import prepare_process
from paring.targets.executorch.library import import_executorch
from paring.targets.programs import Entry, silenced

PHOTOS = "model=timm data=folder data.root={photos} model.name="
MINILM = (
    "task=embedding model=hf model.name=sentence-transformers/all-MiniLM-L6-v2 data=table data.root={sst2} "
    "data.text=text_a data.label=null quant.weight_bits=4 quant.group_size=32"
)
JOBS = {
    "ResNet-18": PHOTOS + "resnet18.a1_in1k",
    "MobileNetV2": PHOTOS + "mobilenetv2_100.ra_in1k",
    "MobileNetV3-Small": PHOTOS + "mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0": PHOTOS + "efficientnet_b0.ra_in1k",
    "MiniLM, 4 bits in linear layers": MINILM + " quant.quantizable_layer_type=Linear",
    "MiniLM, 4 bits in tables too": MINILM,
}
HEADINGS = ["Model", "Loss", "Times faster", "Times smaller", "Peer: loss", "Times faster", "Times smaller"]
TIMED_SAMPLES = 16
ROUNDS = 30


def lowered(program: torch.export.ExportedProgram) -> bytes:
    """Lower a program as ExecuTorch's documentation does."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    with silenced():
        return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer


def image_files(job) -> tuple[bytes, bytes]:
    """Return the float file, and that of `XNNPACKQuantizer` with a scale for each channel and the same calibration."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    images = torch.cat(list(context_for(job).inputs)).contiguous()
    example = (images[:1],)
    model = dense_baseline(job).eval().to(memory_format=torch.contiguous_format)
    settings = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(settings)
    observed = prepare_pt2e(torch.export.export(model, example).module(), quantizer)
    with torch.no_grad():
        for image in images:
            observed(image[None])
    quantized = convert_pt2e(observed)
    return lowered(torch.export.export(model, example)), lowered(torch.export.export(quantized, example))


def text_files(job) -> tuple[bytes, bytes]:
    """Return the float file, and torchao's with 4-bit linear layers in groups of 32. Its embeddings stay float."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model = dense_baseline(job).eval()
    example = placed(model, job.sample(model, 1))
    tensors = tuple(tensor_list(example))
    shapes = (tuple({1: torch.export.Dim.DYNAMIC(max=job.data.largest["length"])} for _ in tensors),)
    in_float = lowered(torch.export.export(Entry(model, example), tensors, dynamic_shapes=shapes))
    quantize_(model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    return in_float, lowered(torch.export.export(Entry(model, example), tensors, dynamic_shapes=shapes))


def loss_of(outputs: torch.Tensor, reference: torch.Tensor, is_text: bool) -> float:
    """Return 1 less the mean cosine of embeddings, or the mean KL divergence of class scores."""
    if is_text:
        return float(1 - torch.cosine_similarity(outputs, reference).mean())
    return float((reference.softmax(1) * (reference.log_softmax(1) - outputs.log_softmax(1))).sum(1).mean())


def run_all(method, samples: list[list[torch.Tensor]]) -> torch.Tensor:
    return torch.cat([method.execute(sample)[0] for sample in samples])


def measure(name: str, args: argparse.Namespace) -> list[str]:
    from executorch.runtime import Runtime

    words = JOBS[name].format(photos=args.photos, sst2=args.sst2).split()
    words = [*words, "quant=ptq", "target=executorch", "logger=none", *args.overrides]
    folder = args.out / name.replace(",", "").replace(" ", "-")
    if not (folder / "run/summary.json").exists() and paring_main(["train", *words, f"hydra.run.dir={folder / 'run'}"]):
        raise SystemExit(1)
    job = job_for(words)
    is_text = "task=embedding" in words
    files = {"Float": folder / "float.pte", "Paring": folder / "run/model.pte", "Peer": folder / "peer.pte"}
    if not files["Peer"].exists():
        in_float, peer = text_files(job) if is_text else image_files(job)
        files["Float"].write_bytes(in_float)
        files["Peer"].write_bytes(peer)

    batches = job.data.in_batches_of(1).evaluation(args.split)
    samples = [[x.clone(memory_format=torch.contiguous_format) for x in tensor_list(inputs)] for inputs, _ in batches]
    programs = {label: Runtime.get().load_program(path) for label, path in files.items()}
    methods = {label: program.load_method("forward") for label, program in programs.items()}
    outputs = {label: run_all(method, samples) for label, method in methods.items()}
    work = {label: partial(run_all, method, samples[:TIMED_SAMPLES]) for label, method in methods.items()}
    times = interleaved(work, ROUNDS)
    row = [name]
    for label in ("Paring", "Peer"):
        row += [
            f"{loss_of(outputs[label], outputs['Float'], is_text):.4f}",
            f"{ratio(times['Float'], times[label]):.2f}",
            f"{files['Float'].stat().st_size / files[label].stat().st_size:.1f}",
        ]
    print(" | ".join(row), f"(float: {1000 * statistics.median(times['Float']) / TIMED_SAMPLES:.2f} ms)", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="ImageNet photographs in folders named by WordNet id")
    parser.add_argument("--sst2", help="a folder of SST-2's tables")
    parser.add_argument("--out", type=Path, default=Path("outputs/phones"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    prepare_process()
    import_executorch()
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(1)  # safe here, since no file is open yet
    publish("phones", HEADINGS, [measure(name, args) for name in args.only], PAGE if args.publish else None)


if __name__ == "__main__":
    main()
