"""Knowledge distillation (Hinton et al., 2015)."""

from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from paring.callbacks.base import CompressionCallback, Stage
from paring.errors import ParingError
from paring.graph.calls import call, copy_of, device_of
from paring.graph.inputs import Inputs
from paring.layers.adoption import adopt
from paring.layers.checkpoints import load_strictly
from paring.layers.plain import folded_copy
from paring.layers.sync import sync_weights_to, warmed_up
from paring.methods.kd import KdOptions
from paring.tasks.class_scores import as_rows, logits_of, usual_class_axis


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float, *, class_axis: int | None = None) -> Tensor:
    """T^2 KL(softmax(teacher / T) || softmax(student / T)), as the mean over samples, and their tokens or pixels.

    By default logits are [batch, classes], [batch, time, classes] or [batch, classes, height, width].
    """
    if student.shape != teacher.shape:
        raise ParingError(f"the teacher gives logits of {tuple(teacher.shape)}, but the model {tuple(student.shape)}")
    axis = usual_class_axis(student) if class_axis is None else class_axis
    if student.shape[axis] < 2:
        raise ParingError(f"logits of {tuple(student.shape)} have one class on axis {axis}, so any softmax is 1")
    floor = torch.finfo(torch.float32).min  # for classes that are masked out
    ours, theirs = (
        F.log_softmax(as_rows(x, axis).float() / temperature, 1).clamp_min(floor) for x in (student, teacher)
    )
    return F.kl_div(ours, theirs, log_target=True, reduction="batchmean") * temperature**2


class Distillation(CompressionCallback[KdOptions]):
    """Holds the teacher. In `training_step`, return `distillation.loss(task_loss, logits, inputs)`.

    `teacher` is a module; "dense", the model as it is before compression; or "ema", a moving average of the
    compressed model.
    """

    stage, declared, positional = Stage.TEACHER, KdOptions, ("teacher",)

    def prepare(self) -> None:
        self.source: nn.Module | str = self.options.teacher
        if not isinstance(self.source, nn.Module) and self.source not in ("dense", "ema"):
            raise ParingError(f"teacher={self.source!r} must be a module, 'dense' or 'ema'")
        self.stored: dict[str, Tensor] = {}
        self.teacher: nn.Module | None = None
        self.step = 0
        self.keeps_weights = False  # true for a copy of the model, which a restarted program may not have

    def apply(self) -> None:
        if self.source == "dense":
            self.source = copy_of(self.model)
            self.keeps_weights = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.source == "dense":
            raise ParingError("the model is compressed already, so pass a dense one as teacher=; a checkpoint fills it")
        teacher = copy_of(self.source if isinstance(self.source, nn.Module) else self.model)
        if self.stored:
            load_strictly(teacher, self.stored)
        teacher = teacher.to(device_of(self.model)).eval().requires_grad_(False)
        self.kept, self.step = teacher, trainer.global_step
        if self.source != "ema":
            teacher = copy_of(teacher)
            adopt(teacher, self.context.example)
            teacher = folded_copy(teacher, self.context.example)
        self.teacher = teacher

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.source == "ema" and trainer.global_step > self.step:
            sync_weights_to(self.model, self.kept, warmed_up(self.options.decay, self.step))
            self.step = trainer.global_step

    def loss(self, task_loss: Tensor, logits: Tensor, inputs: Inputs) -> Tensor:
        """(1 - alpha) x task loss + alpha x distillation loss."""
        assert self.teacher is not None
        with torch.no_grad():
            target = call(self.teacher, inputs)
        term = distillation_loss(
            logits_of(logits), logits_of(target), self.options.temperature, class_axis=self.options.class_axis
        )
        return (1 - self.options.alpha) * task_loss + self.options.alpha * term

    def adjust_loss(self, loss: Tensor, output: Any, inputs: Inputs) -> Tensor:
        return self.loss(loss, output, inputs)

    def state_dict(self) -> dict[str, Any]:
        saved = self.teacher is not None and (self.source == "ema" or self.keeps_weights)
        return {"teacher": self.kept.state_dict() if saved else self.stored}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stored = state_dict["teacher"]
        self.keeps_weights |= bool(self.stored)
