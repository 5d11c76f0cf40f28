"""What a researcher might keep beside a config."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback

import paring


def smallest(weight):
    return -weight.abs()


def lottery(weight, input_rms):
    return torch.rand_like(weight) * input_rms


def misshapen(weight):
    return weight.flatten()


def stripes(weight, period=2):
    return (torch.arange(weight.numel()) % period == 0).reshape(weight.shape)


def linear_ramp(weight, progress, sparsity):
    return weight.abs() >= weight.abs().quantile(progress * sparsity)


def half_range(values, kind):
    return values.abs().amax(1) / (2 if kind == "weight" else 1)


def even_levels(levels):
    return (levels / 2).trunc() * 2


@dataclass
class Dice(Callback):
    """Its state, and its draws from the global generator, change the weights."""

    size: float
    total: float = 0.0
    alpha: float | None = None  # the optimizer's

    def on_train_batch_end(self, trainer, module, *_):
        self.total += float(torch.rand(()))
        self.alpha = trainer.optimizers[0].param_groups[0].get("alpha")
        module.model.fc.bias.data += self.size * self.total

    def state_dict(self):
        return {"total": self.total, "alpha": self.alpha}

    def load_state_dict(self, state):
        self.total, self.alpha = state["total"], state["alpha"]


class ShrinkOptions(paring.Options):
    strength: float = paring.option(0.5, doc="Of the penalty")


class Shrinking(paring.CompressionCallback):
    """Prunes a quarter, and pulls the head towards zero."""

    stage, declared = paring.Stage.PRUNE, ShrinkOptions

    def apply(self):
        paring.prune_magnitude(self.model, 0.25)

    def adjust_loss(self, loss, output, inputs):
        return loss + self.options.strength * self.model.fc.weight.abs().sum()


@dataclass
class Witness(Callback):
    """Each rank writes its model when training ends, and rank 1 kills itself at the step in a file, if there is one."""

    folder: str

    def on_train_batch_end(self, trainer, *_):
        order = Path(self.folder, "kill")
        if trainer.global_rank == 1 and order.exists() and trainer.global_step == int(order.read_text()):
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_end(self, trainer, module):
        torch.save(module.state_dict(), Path(self.folder, f"{trainer.global_rank}.pt"))


class Averaging(Callback):
    def state_dict(self):
        return {"mean": np.mean([1, 2])}


class Zeroing(Callback):
    def on_train_end(self, trainer, module):
        module.model.fc.bias.data.zero_()


def ranking():
    from torchmetrics import SpearmanCorrCoef

    def loss(output, target):
        return (output[:, 0] - target).square().mean()

    return paring.CustomTask(loss, SpearmanCorrCoef(), decode=lambda output: output[:, 0], name="spearman")


class Spoiling(Callback):
    """Ruins the weights in the last epoch."""

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.current_epoch == trainer.max_epochs - 1:
            module.model.fc.weight.data.zero_()
