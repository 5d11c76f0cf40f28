"""The LightningModule of a run: loss, metrics and optimizer. It knows no compression method."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.errors import HopelessError
from paring.graph.calls import probe

LossTerm = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(loss so far, logits, images) -> loss"""


@dataclass(frozen=True)
class Optimization:
    kind: str = "sgd"
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: str = "cosine"
    warmup: float = 0.0
    label_smoothing: float = 0.0

    def factor(self, step: int, total: int) -> float:
        """The learning rate's multiplier: a linear rise over the share `warmup`, then the schedule."""
        rise = int(self.warmup * total)
        if step < rise:
            return (step + 1) / rise
        progress = (step - rise) / max(total - rise, 1)
        return {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}.get(self.schedule, 1.0)


def logits_of(output: Any) -> Tensor:
    """Models with auxiliary heads give a tuple in training, with the main logits first."""
    logits: Tensor = output[0] if isinstance(output, tuple) else output
    return logits


@contextmanager
def lone_sample(model: nn.Module, inputs: Tensor) -> Iterator[None]:
    """In a batch of one, a norm that would see a single value for each channel uses its running statistics."""
    norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training] if len(inputs) == 1 else []
    starved: list[nn.Module] = []
    if norms:
        hooks = [
            n.register_forward_pre_hook(lambda n, args: starved.extend([n] * (args[0].shape[2:].numel() == 1)))
            for n in norms
        ]
        probe(model, inputs)
        for hook in hooks:
            hook.remove()
    for norm in starved:
        norm.training = False
    try:
        yield
    finally:
        for norm in starved:
            norm.training = True


class Classification(LightningModule):
    finishes_with_fit = False
    """The caller finishes the methods, after it has saved the state from which training could go on."""

    def __init__(
        self,
        model: nn.Module,
        optimization: Optimization,
        *,
        extra_loss: LossTerm | None = None,
        layout: torch.memory_format = torch.contiguous_format,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.optimization, self.extra_loss, self.layout = model, optimization, extra_loss, layout
        self._train_forward = torch.compile(self.forward) if compiled else self.forward

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model(images))

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        plain = self.layout == torch.contiguous_format  # with one channel, only a copy gets rid of the other strides
        return batch[0].to(memory_format=self.layout, copy=plain), batch[1]

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor]:
        images, labels = batch
        with lone_sample(self.model, images):
            logits = self._train_forward(images if self.extra_loss is None else images.clone())  # it may write to them
        loss = own = F.cross_entropy(logits, labels, label_smoothing=self.optimization.label_smoothing)
        if self.extra_loss is not None:
            loss = self.extra_loss(loss, logits, images)
        if not loss.isfinite():
            raise self._diverged("loss", loss)
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": loss, "measures": torch.stack([loss.detach().float(), accuracy, own.detach().float()])}

    def _diverged(self, name: str, loss: Tensor) -> HopelessError:
        return HopelessError(
            f"training has diverged: the {name} is {float(loss.detach())} at step {self.global_step}. "
            "Start again with a lower learning rate."
        )

    def on_validation_epoch_start(self) -> None:
        self._totals = torch.zeros(3, device=self.device)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = batch
        logits, real = self(images).float(), labels >= 0  # -1 marks the padding that evens out the ranks
        loss = F.cross_entropy(logits, labels, reduction="sum", ignore_index=-1)
        self._totals += torch.stack([loss, (logits.argmax(1) == labels).sum(), real.sum()])

    def on_validation_epoch_end(self) -> None:
        loss, correct, count = self.trainer.strategy.reduce(self._totals, reduce_op="sum")
        if not loss.isfinite():
            raise self._diverged("validation loss", loss)
        self.log_dict({"val/loss": loss / count, "val/accuracy": correct / count, "val/images": count})

    def configure_optimizers(self) -> Any:
        options = self.optimization
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [  # biases, norms and learned steps do not decay
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        optimizer: torch.optim.Optimizer
        if options.kind == "sgd":
            nesterov = options.momentum > 0
            optimizer = torch.optim.SGD(groups, options.lr, options.momentum, nesterov=nesterov, foreach=True)
        else:
            optimizer = torch.optim.AdamW(groups, options.lr, (options.momentum, 0.999), foreach=True)
        total = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: options.factor(step, total))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
