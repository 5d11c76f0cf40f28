"""The contestants that train on a GPU: bare steps, and whole commands on made-up images."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from contest import DEVICE, Turn
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from step_speed import ours
from timing import interleaved
from torch import Tensor, nn
from torchvision.models import resnet50

from paring.cli.main import main as paring_main
from paring.models.cifar_resnet import resnet20
from paring.run.training.compilation import compiled_step
from paring.run.training.optimization import Optimization

HELD_OUT = 20  # images, in each of the splits `val` and `test`
BARE_STEPS = 10  # in one timing


def write_jpegs(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Write smooth images with some grain, which take as long to decode as photographs do."""
    grain = np.random.default_rng(0).integers(0, 24, (size[1], size[0], 3), np.uint8)
    splits = ["train"] * count + ["val"] * HELD_OUT + ["test"] * HELD_OUT

    def write(index: int, split: str) -> None:
        folder = root / split / str(index % 10)
        folder.mkdir(parents=True, exist_ok=True)
        smooth = Image.fromarray(np.random.default_rng(index).integers(0, 230, (12, 16, 3), np.uint8)).resize(size)
        Image.fromarray(np.asarray(smooth) + grain).save(folder / f"{index}.jpg", quality=90)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(len(splits)), splits))
    return root


def bare_steps(model: nn.Module, images: Tensor, *, compiled: bool = False) -> Callable[[], None]:
    """Return a function that takes `BARE_STEPS` steps in bfloat16 on ready tensors, and waits for them."""
    model = model.to(DEVICE, memory_format=torch.channels_last).train()
    images = images.to(DEVICE, memory_format=torch.channels_last)
    labels = torch.arange(len(images), device=DEVICE) % 10
    optimizer = Optimization("sgd", 1e-4).optimizer_for(model.parameters(), fused=True)

    def losses(x: Tensor, y: Tensor) -> tuple[Tensor]:
        return (nn.functional.cross_entropy(model(x), y),)

    step = compiled_step(losses, in_cuda_graph=DEVICE.type == "cuda") if compiled else losses

    def steps() -> None:
        for _ in range(BARE_STEPS):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16):
                (loss,) = step(images, labels)
            loss.backward()
            optimizer.step()
        if not next(model.parameters()).grad.any():  # reading this also waits for the GPU
            raise SystemExit("the first layer gets no gradient, so this is no whole step")

    return steps


def milliseconds_a_step(steps: Callable[[], None]) -> float:
    return 1000 * statistics.median(interleaved({"steps": steps}, rounds=3, warmup=1)["steps"]) / BARE_STEPS


def resnet50_step(compressed: bool, compiled: bool, turn: Turn) -> None:
    """Time a step of the dense model, or with 2:4 sparsity and QAT."""
    model = resnet20(num_classes=10) if turn.small else resnet50(num_classes=10)
    images = torch.randn((4, 3, 32, 32) if turn.small else (128, 3, 224, 224), device=DEVICE)
    if compressed:
        model = ours(model.to(DEVICE), images[:16])
    steps = bare_steps(model, images, compiled=compiled)
    steps()
    # The peak includes the recording, since a CUDA graph's memory stays reserved for it afterwards.
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
    turn.take()
    turn.finish({"ms": milliseconds_a_step(steps), "bytes": peak})


class Hooks(Callback):
    """Lets a contestant act within the run that it has started in its own process."""

    after_first_epoch: Callable[[], None] = staticmethod(lambda: None)
    after_training: Callable[[int], None]

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.current_epoch == 1:
            Hooks.after_first_epoch()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        Hooks.after_training(trainer.global_step)


def train(words: str, turn: Turn) -> Path:
    folder = turn.folder / turn.name
    words += f" baseline.epochs=0 logger=none +callbacks.hooks={{_target_:gpu_training.Hooks}} hydra.run.dir={folder}"
    if paring_main(["train", *words.split()]):
        raise SystemExit(f"paring train {words} failed")
    return folder


def training_pace(name: str, compiled: bool, turn: Turn) -> None:
    """Time `train.py` over its second and third epoch, with their validation and checkpoints, and then bare steps."""
    if name == "resnet50":
        make, side, size, count = resnet50, 224, (500, 375), 12_800
        words = "model=torchvision model.name=resnet50 model.pretrained=false data.memory_mb=0"
    else:
        make, side, size, count = resnet20, 32, (32, 32), 25_600
        words = "model=resnet20"
    batch = 4 if turn.small else 128
    root = write_jpegs(turn.folder / f"{turn.name}-images", 16 if turn.small else count, size)
    words += f" data=folder data.root={root} data.batch_size={batch} data.flip=true optim=sgd optim.lr=1e-4"
    words += f" trainer.max_epochs=3 trainer.precision=bf16-mixed compile={compiled}"
    words += f" threads={1 if turn.small else os.cpu_count()}"
    began = 0.0

    def start_clock() -> None:
        nonlocal began
        turn.take()
        began = time.perf_counter()

    def stop_clock(steps: int) -> None:
        ms = 1000 * (time.perf_counter() - began) / (steps * 2 / 3)
        bare = bare_steps(make(num_classes=10), torch.randn(batch, 3, side, side))
        turn.finish({"ms": ms, "bare_ms": milliseconds_a_step(bare)})

    Hooks.after_first_epoch, Hooks.after_training = start_clock, stop_clock
    train(words, turn)


def whole_command(turn: Turn) -> None:
    """Run the command of docs/gpu.md with a few steps of training, beside the others as they are built."""
    name = "test_vit" if turn.small else "vit_large_patch16_224"
    root = write_jpegs(turn.folder / "photos", 32, (256, 256))
    words = f"model=timm model.name={name} model.pretrained=false data=folder data.root={root}"
    words += " prune=asp quant=qat target=cuda export.latency_batch=64"
    # These only shorten what comes before the end of the training.
    words += " trainer.max_epochs=1 data.batch_size=16 data.tuning_batch_size=8 data.workers=1"
    words += " prune.permute=false prune.refit=false"
    ends = []
    Hooks.after_training = lambda steps: ends.append(time.time())
    folder = train(words, turn)
    figures = {name: (folder / name).stat().st_mtime - ends[0] for name in ("model.pt2", "summary.json")}
    turn.wait_until_all_are_built()
    turn.finish(figures)
