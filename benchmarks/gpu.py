"""`target=cuda` and the harness on a GPU, with random weights of the real shapes. It needs no data and no download.

python benchmarks/gpu.py --publish                         # each of --only takes a few minutes
python benchmarks/gpu.py --only fp8 --photos imagenet-photos  # accuracy, with real weights; it needs no GPU
"""

import argparse
import copy
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from publishing import PAGE, publish
from step_speed import fx_qat, ours
from timing import interleaved, milliseconds, ratio, verdict
from torch import Tensor, nn

import paring
from paring.cli.main import main as paring_main
from paring.models.cifar_resnet import resnet20
from paring.run.processes.process import prepare_process
from paring.targets.choice import TARGETS
from paring.targets.cuda import device as gpu
from paring.targets.target import ExportOptions

Row = tuple[str, str, str, str]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SMALL_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TORCHAO = ("Float8DynamicActivationFloat8WeightConfig", "Int8DynamicActivationInt8WeightConfig",
           "Float8DynamicActivationFloat8SemiSparseWeightConfig")  # fmt: skip


def run(folder: Path, words: str) -> dict:
    if not (folder / "summary.json").exists() and paring_main(["train", *words.split(), f"hydra.run.dir={folder}"]):
        raise SystemExit(f"paring train {words} failed")
    return json.loads((folder / "summary.json").read_text())


def torchao_calls(model: nn.Module, x: Tensor) -> dict[str, Callable[[], object]]:
    """Each setting that this torchao has and that runs here, compiled as ours is."""
    from torchao import quantization

    calls = {}
    for name in (name for name in TORCHAO if hasattr(quantization, name)):
        try:
            twin = copy.deepcopy(model).bfloat16()
            quantization.quantize_(
                twin, getattr(quantization, name)(), lambda m, n: isinstance(m, nn.Linear) and m.out_features % 16 == 0
            )
            call = partial(gpu.compiled(twin), x.bfloat16() if x.is_floating_point() else x)
            with torch.no_grad():
                call()
            calls[name] = call
        except Exception as error:
            print(f"torchao's {name} does not run here: {error!r:.200}")
    return calls


def shipped(work: str, dense: nn.Module, x: Tensor, folder: Path, **selection: list[str]) -> Iterator[Row]:
    """2:4 with each 8-bit format, in turns with the dense model in bfloat16 and with torchao's settings."""
    dense, x, options = dense.to(DEVICE).eval(), x.to(DEVICE), ExportOptions(batch_size=len(x))
    TARGETS["cuda"].write(dense, x[:2], folder / "bf16.pt2", options)
    gains = {}
    for format in (format for format in ("int", "fp8") if gpu.usable_gpu(format)):
        paring.prune_nm(model := copy.deepcopy(dense), example_input=x[:2], layer_types=["Linear"], **selection)
        paring.quantize(model, example_input=x[:2], runtime="cuda", format=format, **selection)
        paring.calibrate(model, [x[:2]])
        gains[format] = TARGETS["cuda"].write(model, x[:2], folder / f"{format}.pt2", options).figures
    torch.compiler.reset()
    files = {name: TARGETS["cuda"].for_format("int").open(folder / f"{name}.pt2") for name in ("bf16", *gains)}
    calls = {name: partial(file.run, file.feed(x)) for name, file in files.items()} | torchao_calls(dense, x)
    times = dict(zip(calls, gpu.timed(list(calls.values()), 5.0), strict=True))
    peers = ["bf16", *sorted(times.keys() - files.keys(), key=lambda name: times[name].ms)[:1]]
    for format, figures in gains.items():
        own, peak = times[format], times[format].peak_bytes + files[format].weight_bytes
        figure = f"{own.ms:.2f} ms, {peak / 1e6:,.0f} MB; 2:4 adds {figures.get('sparsity_speedup', 1):.2f}x"
        for peer in peers:
            yield (
                f"{work}, 2:4 and {format}",
                figure,
                f"{peer}: {times[peer].ms:.2f} ms",
                verdict(times[peer].ms / own.ms),
            )


def vit(args: argparse.Namespace) -> Iterator[Row]:
    import timm

    name, batch, side = ("test_vit", 4, 160) if args.small else ("vit_large_patch16_224", 64, 224)
    yield from shipped("ViT-L/16, batch 64", timm.create_model(name), torch.randn(batch, 3, side, side), args.out)


class Blocks(nn.Module):
    """Two blocks behind an embedding of a few tokens, and no head."""

    def __init__(self, sizes: dict[str, int]) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        self.inner = LlamaModel(LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens).last_hidden_state


def llama(args: argparse.Namespace) -> Iterator[Row]:
    tokens = torch.randint(256, (4, 32 if args.small else 2048))
    yield from shipped(
        "Llama-3-8B's blocks, 8,192 tokens", Blocks(SMALL_LLAMA if args.small else LLAMA), tokens, args.out
    )


def step_of(model: nn.Module, images: Tensor, layout: torch.memory_format, count: int = 1) -> Callable[[], None]:
    """`count` steps in bfloat16, and the wait for them."""
    model, images = model.to(DEVICE, memory_format=layout).train(), images.to(DEVICE, memory_format=layout)
    optimizer, labels = (
        torch.optim.SGD(model.parameters(), 1e-4, 0.9, foreach=True),
        torch.arange(len(images)).to(DEVICE) % 10,
    )

    def steps() -> None:
        for _ in range(count):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda" and count > 1):
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return steps


def write_jpegs(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Smooth images with some grain, which take as long to decode as photographs do."""
    random = np.random.default_rng(0)
    grain = random.integers(0, 24, (size[1], size[0], 3), np.uint8)
    for index in range(count + 40):
        split = "train" if index < count else "val" if index < count + 20 else "test"
        (folder := root / split / str(index % 10)).mkdir(parents=True, exist_ok=True)
        smooth = Image.fromarray(random.integers(0, 230, (12, 16, 3), np.uint8)).resize(size)
        Image.fromarray(np.asarray(smooth) + grain).save(folder / f"{index}.jpg", quality=90)
    return root


def training(args: argparse.Namespace) -> Iterator[Row]:
    """The steps' own seconds, with their loading, from a run's summary."""
    from torchvision.models import resnet50

    jobs = {
        "ResNet-50 at 224 px, from JPEG files": (
            resnet50,
            224,
            (500, 375),
            12_800,
            "model=torchvision model.name=resnet50 model.pretrained=false data.memory_mb=0",
        ),
        "ResNet-20 at 32 px": (resnet20, 32, (32, 32), 25_600, "model=resnet20"),
    }
    for work, (make, side, size, count, words) in jobs.items():
        batch, count = (4, 16) if args.small else (128, count)
        root = write_jpegs(args.out / f"images{side}", count, size)
        words += f" data=folder data.root={root} data.batch_size={batch} data.flip=true baseline.epochs=0 optim=sgd"
        words += f" optim.lr=1e-4 trainer.max_epochs={1 if args.small else 3} logger=none"
        summary = run(args.out / f"train{side}", words + " trainer.precision=bf16-mixed" * (DEVICE.type == "cuda"))
        bare = step_of(
            make(num_classes=10),
            torch.randn(batch, 3, side, side),
            torch.channels_last,
            steps := 2 if args.small else 20,
        )
        ours_ms = 1000 * summary["train_seconds"] / summary["steps"]
        bare_ms = 1000 * statistics.median(interleaved({"bare": bare}, 3, 1)["bare"]) / steps
        yield (
            f"`train.py`, {work}",
            f"{ours_ms:.1f} ms a step",
            f"bare steps: {bare_ms:.1f} ms",
            f"{bare_ms / ours_ms:.2f} of their speed",
        )


def qat_step(args: argparse.Namespace) -> Iterator[Row]:
    from torchvision.models import resnet50

    model = resnet50(num_classes=10).to(DEVICE)
    images = torch.randn((4, 3, 64, 64) if args.small else (64, 3, 224, 224)).to(DEVICE)
    layouts = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
    peers = {f"torch.ao FX, {name}": step_of(fx_qat(model, images), images, layout) for name, layout in layouts.items()}
    times = interleaved(
        {**peers, "ours": step_of(ours(model, images), images, torch.channels_last)}, 3 if args.small else 15
    )
    best = min(peers, key=lambda name: statistics.median(times[name]))
    yield (
        "A 2:4 and QAT step, ResNet-50",
        milliseconds(times["ours"]),
        f"{best}: {milliseconds(times[best])}",
        verdict(ratio(times[best], times["ours"])),
    )


def rounding(args: argparse.Namespace) -> Iterator[Row]:
    from transformers import BertTokenizer, LlamaConfig, LlamaForCausalLM

    windows, length = (4, 32) if args.small else (128, 2048)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(8000))]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(model := args.out / "block")
    config = LlamaConfig(vocab_size=len(words), num_hidden_layers=1, **(SMALL_LLAMA if args.small else LLAMA))
    LlamaForCausalLM(config).bfloat16().save_pretrained(model)
    for seed, (split, count) in enumerate({"train": windows + 2, "test": 2}.items()):
        (args.out / f"{split}.txt").write_text(" ".join(np.random.default_rng(seed).choice(words[5:], count * length)))
    job = f"model=hf model.name={model} data=text data.train={args.out}/train.txt data.test={args.out}/test.txt"
    job += f" data.sequence_length={length} data.val_windows=1 calibration.samples={windows} logger=none"
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    summary = run(
        args.out / "rounded", f"{job} quant=ptq quant.weight_bits=4 quant.group_size={32 if args.small else 128}"
    )
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if DEVICE.type == "cuda" else ""
    yield "4-bit rounding of one such block, 128 windows of 2,048", f"{summary['train_seconds']:.0f} s{memory}", "", ""


def fp8_accuracy(args: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    job = f"model=hf model.name=google/vit-base-patch16-224 data=folder data.root={args.photos} data.batch_size=16"
    summary = run(args.out / "vit-fp8", f"{job} target=cuda quant=ptq quant.format=fp8 logger=none")
    dense, exported = summary["dense"], summary["exported"]
    yield "Dense, bfloat16", f"{dense['score']:.2%}", "", "", f"{dense['bytes'] / 1e6:.0f}"
    yield (
        "FP8",
        f"{exported['score']:.2%}",
        f"{exported['dense_agreement']:.1%}",
        f"{exported['divergence']:.4f}",
        f"{exported['bytes'] / 1e6:.0f}",
    )


TIMED = {"vit": vit, "llama": llama, "training": training, "qat": qat_step, "rounding": rounding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*TIMED, "fp8"], default=list(TIMED))
    parser.add_argument("--photos", type=Path, help="ImageNet photographs in class folders, for fp8")
    parser.add_argument("--small", action="store_true", help="toy sizes, to check the script; never published")
    parser.add_argument("--out", type=Path, help="finished runs here are reused (default: a temporary folder)")
    parser.add_argument("--publish", action="store_true")
    args, timed = parser.parse_args(), []
    prepare_process()
    page = PAGE if args.publish and not args.small else None
    if (cause := gpu.why_no_gpu("int")) and set(args.only) & ({"vit", "llama"} if args.small else TIMED.keys()):
        raise SystemExit(f"nothing can be timed, since {cause}")
    with tempfile.TemporaryDirectory() as scratch:
        (out := (args.out or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        args.out = out
        for name in (name for name in args.only if name in TIMED):
            for row in TIMED[name](args):
                print(" | ".join(row), flush=True)
                timed.append(row)
        if timed:
            publish("gpu", ["Work", "Paring", "Peer", "Result"], timed, page if len(args.only) >= len(TIMED) else None)
        if "fp8" in args.only:
            publish(
                "fp8", ["ViT-B/16", "Accuracy", "Same as dense", "KL from dense", "MB"], list(fp8_accuracy(args)), page
            )


if __name__ == "__main__":
    main()
