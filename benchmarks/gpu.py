"""`target=cuda` and the harness on a GPU, with random weights of the real shapes. It needs no data and no download.

python benchmarks/gpu.py --publish                            # the benchmarks, and then the tests that need a GPU
python benchmarks/gpu.py --only fp8 --photos imagenet-photos  # accuracy, with real weights; it needs no GPU

Most of the time goes on compiling. So each contestant is built in a process of its own, side by side with the others,
and is timed alone once all are ready.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from lightning.pytorch import Callback
from PIL import Image
from publishing import PAGE, publish
from step_speed import ours
from timing import interleaved, verdict
from torch import Tensor, nn
from torchvision.models import resnet50

import paring
from paring.cli.main import main as paring_main
from paring.models.cifar_resnet import resnet20
from paring.plugins.registry import TARGETS
from paring.run.processes.process import prepare_process
from paring.run.training.compilation import compiled_step
from paring.run.training.optimization import Optimization
from paring.targets.backend import backend_of
from paring.targets.cuda import backend as cuda_target
from paring.targets.cuda import device as gpu
from paring.targets.graphs import ExportOptions, Graph

Row = tuple[str, str, str, str]
Measure = Callable[[], dict[str, float]]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SMALL_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {"vit": "ViT-L/16, batch 64", "llama": "Llama-3-8B's blocks, 8,192 tokens"}
OURS, TORCHAO = ("int", "fp8"), ("PerRow", "PerTensor")
STEPS = ("dense", "eager", "compiled")


def run(folder: Path, words: str) -> dict:
    if not (folder / "summary.json").exists() and paring_main(["train", *words.split(), f"hydra.run.dir={folder}"]):
        raise SystemExit(f"paring train {words} failed")
    return json.loads((folder / "summary.json").read_text())


class Blocks(nn.Module):
    """Two blocks behind an embedding of a few tokens, and no head."""

    def __init__(self, sizes: dict[str, int]) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        self.inner = LlamaModel(LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens).last_hidden_state


def model_and_batch(name: str, small: bool) -> tuple[nn.Module, Tensor]:
    import timm

    with DEVICE:
        if name == "llama":
            return Blocks(SMALL_LLAMA if small else LLAMA).eval(), torch.randint(256, (4, 32 if small else 2048))
        if small:
            return timm.create_model("test_vit").eval(), torch.randn(4, 3, 160, 160)
        return timm.create_model("vit_large_patch16_224").eval(), torch.randn(64, 3, 224, 224)


@torch.no_grad()
def torchao_file(name: str, granularity: str, args: argparse.Namespace) -> Measure:
    """torchao's FP8, which is its fastest setting on these models. It is compiled and replayed as ours is."""
    from torchao import quantization as ao

    model, x = model_and_batch(name, args.small)
    setting = ao.Float8DynamicActivationFloat8WeightConfig(granularity=getattr(ao, granularity)())
    ao.quantize_(model.bfloat16(), setting, lambda m, _: isinstance(m, nn.Linear) and m.out_features % 16 == 0)
    call = partial(gpu.compiled(model), x.bfloat16() if x.is_floating_point() else x)
    call()
    return lambda: {"ms": gpu.timed([call], 1.0)[0].ms}


def paring_file(name: str, format: str, args: argparse.Namespace) -> Measure:
    """The file with 2:4 and this 8-bit format, or for `bf16` the dense file."""
    model, x = model_and_batch(name, args.small)
    if format != "bf16":
        scales = "abs_max" if format == "fp8" else "channel_wise_abs_max"
        paring.prune_nm(model, example_input=x[:2], layer_types=["Linear"])
        paring.quantize(model, example_input=x[:2], runtime="cuda", format=format, weight_quantize_type=scales)
        paring.calibrate(model, [x[:2]])
    path = args.out / f"{name}-{format}.pt2"
    written = backend_of(TARGETS["cuda"]).write_graph(Graph(model, x[:2], ExportOptions(batch_size=len(x))), path)
    print(name, format, "written", time.strftime("%X"), written.kernels[:7], flush=True)
    file = backend_of(TARGETS["cuda"]).open_graph(path)
    file.compile()
    call = partial(file.run, file.feed(x))
    call()
    return lambda: {"ms": gpu.timed([call], 1.0)[0].ms, **written.figures}


def step_of(model: nn.Module, images: Tensor, count: int, *, compiled: bool = False) -> Callable[[], None]:
    """`count` steps in bfloat16, and the wait for them."""
    model = model.to(DEVICE, memory_format=torch.channels_last).train()
    images = images.to(DEVICE, memory_format=torch.channels_last)
    labels = torch.arange(len(images), device=DEVICE) % 10
    optimizer = Optimization("sgd", 1e-4).optimizer_for(model.parameters(), fused=True)

    def losses(x: Tensor, y: Tensor) -> tuple[Tensor]:
        return (nn.functional.cross_entropy(model(x), y),)

    step = compiled_step(losses, in_cuda_graph=DEVICE.type == "cuda") if compiled else losses

    def steps() -> None:
        for _ in range(count):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                (loss,) = step(images, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    return steps


def step_ms(steps: Callable[[], None], count: int) -> float:
    return 1000 * statistics.median(interleaved({"steps": steps}, 3, 1)["steps"]) / count


def qat_step(_: str, kind: str, args: argparse.Namespace) -> Measure:
    """A ResNet-50 step: `dense`, or with 2:4 and QAT, `eager` or `compiled`."""
    model, count = resnet20(num_classes=10) if args.small else resnet50(num_classes=10), 2 if args.small else 10
    images = torch.randn((4, 3, 32, 32) if args.small else (128, 3, 224, 224), device=DEVICE)
    if kind != "dense":
        model = ours(model.to(DEVICE), images[:16])
    steps = step_of(model, images, count, compiled=kind == "compiled")
    steps()
    # The peak includes the recording, since a CUDA graph's memory stays reserved for it afterwards.
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
    return lambda: {"ms": step_ms(steps, count), "bytes": peak}


class Clock(Callback):
    """Writes the time at which each step ended into a file, when the training ends."""

    def __init__(self, path: str) -> None:
        self.path, self.times = Path(path), []

    def on_train_batch_end(self, *_: object) -> None:
        self.times.append(time.time())

    def on_train_end(self, *_: object) -> None:
        self.path.write_text(json.dumps(self.times))


def clocked_run(folder: Path, words: str) -> tuple[dict, list[float]]:
    clock = folder.with_suffix(".json")
    summary = run(folder, f"{words} logger=none +callbacks.clock={{_target_:gpu.Clock,path:{clock}}}")
    return summary, json.loads(clock.read_text())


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


def command(_: str, __: str, args: argparse.Namespace) -> Measure:
    """The command of docs/gpu.md, with a few steps of training."""
    name, batch = ("test_vit", 8) if args.small else ("vit_large_patch16_224", 16)
    root, folder = write_jpegs(args.out / "photos", 2 * batch, (256, 256)), args.out / "command"
    words = f"model=timm model.name={name} model.pretrained=false baseline.epochs=0 data=folder data.root={root}"
    words += f" data.batch_size={batch} prune=asp quant=qat target=cuda trainer.max_epochs=1 data.workers=1"
    words += "" if args.small else " export.latency_batch=64"
    words += " data.tuning_batch_size=8 prune.permute=false prune.refit=false"  # all of these precede the clock
    _, steps = clocked_run(folder, words)
    ends = {name: (folder / name).stat().st_mtime - steps[-1] for name in ("model.pt2", "summary.json")}
    return lambda: ends


def contestant(build: Callable[..., Measure], work: str, kind: str, args: argparse.Namespace, ready) -> dict:
    """Build one contestant, wait until all the others are built, and measure it with the GPU to itself."""
    prepare_process()
    alone, choose = FileLock(args.out / "gpu.lock"), cuda_target.kernel_times

    def choose_alone(*arguments: object) -> dict:
        with alone:
            return choose(*arguments)

    cuda_target.kernel_times = choose_alone
    try:
        began = time.time()
        measure = build(work, kind, args)
        torch.cuda.empty_cache()
        print(f"{work} {kind} built in {time.time() - began:.0f} s", flush=True)
    except Exception:
        traceback.print_exc()
        raise
    finally:
        ready.wait()
    with alone:
        return measure()


def side_by_side(args: argparse.Namespace) -> dict[tuple[str, str], dict[str, float]]:
    """Return the figures of each contestant that runs here, by its work and its kind."""
    jobs = {}
    for name in MODELS.keys() & set(args.only):
        jobs |= {(name, format): paring_file for format in ("bf16", *OURS)}
        jobs |= {(name, granularity): torchao_file for granularity in TORCHAO}
    if "qat" in args.only:
        jobs |= {("qat", kind): qat_step for kind in STEPS}
    if "command" in args.only:
        jobs["command", "vit"] = command
    if not jobs:
        return {}
    spawning, found = multiprocessing.get_context("spawn"), {}
    with spawning.Manager() as manager, ProcessPoolExecutor(len(jobs), spawning) as pool:
        ready = manager.Barrier(len(jobs))
        futures = {key: pool.submit(contestant, build, *key, args, ready) for key, build in jobs.items()}
        for key, future in futures.items():
            if future.exception() is None:
                found[key] = future.result()
            else:
                print(f"{' '.join(key)} does not run here:", flush=True)
                traceback.print_exception(future.exception())
    return found


def rows_of(found: dict[tuple[str, str], dict[str, float]]) -> Iterator[Row]:
    for name, work in MODELS.items():
        peers = {"compiled bfloat16": found[name, "bf16"]["ms"]} if (name, "bf16") in found else {}
        if theirs := [found[name, kind]["ms"] for kind in TORCHAO if (name, kind) in found]:
            peers["torchao's best"] = min(theirs)
        for format in (format for format in OURS if (name, format) in found):
            own = found[name, format]
            figure = f"{own['ms']:.2f} ms; 2:4 makes its products {own['sparsity_speedup']:.2f}x faster"
            for peer, ms in peers.items():
                yield f"{work}, 2:4 and {format}", figure, f"{peer}: {ms:.2f} ms", verdict(ms / own["ms"])
    if ends := found.get(("command", "vit")):
        figure = f"{ends['model.pt2']:.0f} s to the file, {ends['summary.json']:.0f} s to the summary"
        yield "The command, from the end of training, beside the other contestants", figure, "", ""
    for kind in (kind for kind in STEPS[1:] if ("qat", kind) in found and ("qat", "dense") in found):
        own, dense = found["qat", kind], found["qat", "dense"]
        sides = [f"{side['ms']:.1f} ms, {side['bytes'] / 1e9:.1f} GB" for side in (own, dense)]
        cost = f"{own['ms'] / dense['ms']:.2f} times a dense step"
        yield f"A 2:4 and QAT step in bfloat16, ResNet-50, {kind}", sides[0], f"dense: {sides[1]}", cost


def training(args: argparse.Namespace) -> Iterator[Row]:
    """The pace of `train.py` after its first epoch, which starts the workers and warms up or compiles.

    The time between epochs counts: validating on a few images, and saving a checkpoint.
    """
    resnet50_words = "model=torchvision model.name=resnet50 model.pretrained=false data.memory_mb=0"
    jobs = [
        ("ResNet-50 at 224 px, from JPEG files", resnet50, 224, (500, 375), 12_800, resnet50_words),
        ("ResNet-20 at 32 px", resnet20, 32, (32, 32), 25_600, "model=resnet20"),
        ("ResNet-20 at 32 px, `compile=true`", resnet20, 32, (32, 32), 25_600, "model=resnet20 compile=true"),
    ]
    for number, (work, make, side, size, count, words) in enumerate(jobs):
        batch, count, bare_steps = (4, 16, 2) if args.small else (128, count, 20)
        root = args.out / f"images{side}"
        if not root.exists():
            write_jpegs(root, count, size)
        words += f" data=folder data.root={root} data.batch_size={batch} data.flip=true baseline.epochs=0 optim=sgd"
        words += " optim.lr=1e-4 trainer.max_epochs=3 trainer.precision=bf16-mixed"
        summary, ends = clocked_run(args.out / f"train{number}", words)
        later = ends[len(ends) // 3 - 1 :]
        own_ms = 1000 * (later[-1] - later[0]) / (len(later) - 1)
        bare_ms = step_ms(step_of(make(num_classes=10), torch.randn(batch, 3, side, side), bare_steps), bare_steps)
        figure = f"{own_ms:.1f} ms a step; {1000 * summary['train_seconds'] / summary['steps']:.1f} with its start"
        yield f"`train.py`, {work}", figure, f"bare steps: {bare_ms:.1f} ms", f"{bare_ms / own_ms:.2f} of their speed"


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


USUAL = [*MODELS, "command", "qat", "training", "tests"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*USUAL, "rounding", "fp8"], default=USUAL)
    parser.add_argument("--photos", type=Path, help="ImageNet photographs in class folders, for fp8")
    parser.add_argument("--small", action="store_true", help="toy sizes, to check the script; never published")
    parser.add_argument("--out", type=Path, help="finished runs here are reused (default: a temporary folder)")
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    prepare_process()
    page = PAGE if args.publish and not args.small else None
    needs_gpu = {*MODELS} if args.small else {*USUAL, "rounding"}
    if (cause := gpu.why_no_gpu("int")) and needs_gpu & set(args.only):
        raise SystemExit(f"nothing can be timed, since {cause}")
    with tempfile.TemporaryDirectory() as scratch:
        args.out = (args.out or Path(scratch)).absolute()
        args.out.mkdir(parents=True, exist_ok=True)
        rows = list(rows_of(side_by_side(args)))
        print("\n".join(" | ".join(row) for row in rows), flush=True)  # in case a later part fails
        for part in (training, rounding):
            rows += part(args) if part.__name__ in args.only else []
        if rows:
            publish("gpu", ["Work", "Paring", "Peer", "Result"], rows, page if args.only == USUAL else None)
        if "fp8" in args.only:
            headings = ["ViT-B/16", "Accuracy", "Same as dense", "KL from dense", "MB"]
            publish("fp8", headings, list(fp8_accuracy(args)), page)
    if "tests" in args.only:
        tests = [sys.executable, "-m", "pytest", "-q", "-n", "logical", "tests/targets/test_gpu.py"]
        raise SystemExit(subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode)


if __name__ == "__main__":
    main()
