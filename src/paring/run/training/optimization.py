"""The optimizer of a fit, and the schedule of its learning rate."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from paring.callbacks.options import Keywords
from paring.config.schema import Config
from paring.errors import ParingError
from paring.system.files import PlainData
from paring.system.user_code import instantiate


def _start_momentum(optimizer: Optimizer, *_: object) -> None:
    """Give a momentum buffer of zeros to each weight that has none yet.

    Fused SGD fails if only some weights have a buffer, which happens if a layer is skipped in the first step.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)


@dataclass(frozen=True)
class Optimization:
    """Holds the settings of an optimizer and of its schedule, and builds both."""

    kind: str = "sgd"
    lr: float = 0.01
    momentum: float = 0.9  # for AdamW, this is beta 1
    weight_decay: float = 0.0
    schedule: str = "cosine"
    warmup: float = 0.0  # a share of the steps
    label_smoothing: float = 0.0
    optimizer: PlainData | None = None
    """A `_target_` and its arguments, in place of `kind`."""
    scheduler: PlainData | None = None
    """A `_target_` and its arguments, in place of `schedule` and `warmup`. Its `interval` is "step" or "epoch"."""
    cycles: Callable[[int], int] = lambda epochs: 1
    """Given the number of epochs, returns how many times the schedule runs, in cycles of equal length.

    It runs several times if a method starts it again for each round, as iterative pruning may.
    """

    @classmethod
    def of(cls, config: Config) -> "Optimization":
        """Read the config's `optim` section. Keys that are not fields of this class go to the user's own optimizer."""
        field_names = {field.name for field in fields(cls)}
        if config.optim.kind == "custom":  # `momentum` is then an argument of the user's optimizer
            field_names.remove("momentum")
        known = {key: value for key, value in config.optim.items() if key in field_names}
        others = {key: value for key, value in config.optim.items() if key not in field_names}
        return cls(**known, optimizer=others or None, scheduler=config.scheduler)

    def factor(self, step: int, total: int) -> float:
        """Return the learning rate's multiplier at `step`, in a schedule of `total` steps.

        It rises linearly over the first `warmup` share of the steps, and then follows `schedule`.
        """
        warmup_steps = int(self.warmup * total)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        progress = (step - warmup_steps) / max(total - warmup_steps, 1)
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.schedule == "linear" else 1.0

    def optimizer_for(self, parameters: Iterable[nn.Parameter], *, fused: bool = False) -> Optimizer:
        """Build the optimizer of those parameters that need gradients.

        With `fused`, SGD and AdamW update all the weights in one kernel and one pass over their memory.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        groups = [  # biases, norms and quantizers' learned step sizes do not decay
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        if self.optimizer is not None:
            # This calls the `_target_` with `groups` as its first argument. "optim" is the config key, for messages.
            optimizer = instantiate({**self.optimizer, "lr": self.lr}, "optim", groups)
            if not isinstance(optimizer, Optimizer) or (self.weight_decay and "weight_decay" not in optimizer.defaults):
                raise ParingError(
                    "optim._target_ must give an optimizer, and one that takes optim.weight_decay unless that is 0"
                )
            return optimizer
        kernels: Keywords = {"fused": True} if fused else {"foreach": True}
        if self.kind != "sgd":
            return torch.optim.AdamW(groups, lr=self.lr, betas=(self.momentum, 0.999), **kernels)
        sgd = torch.optim.SGD(groups, self.lr, self.momentum, nesterov=self.momentum > 0, **kernels)
        if fused and self.momentum > 0:
            sgd.register_step_pre_hook(_start_momentum)
        return sgd

    def schedule_for(self, optimizer: Optimizer, steps: int, epochs: int) -> Keywords:
        """Return one cycle's schedule in Lightning's form, given the whole training's `steps` and `epochs`.

        If the user's scheduler has a parameter `total_steps`, `T_max` or `total_iters`, it is passed the cycle's
        length.
        """
        cycles = self.cycles(epochs)
        steps = max(steps // cycles, 1)
        epochs = max(epochs // cycles, 1)
        if self.scheduler is None:
            return {"scheduler": LambdaLR(optimizer, lambda step: self.factor(step, steps)), "interval": "step"}
        spec = dict(self.scheduler)
        interval = spec.pop("interval")
        monitor = spec.pop("monitor")
        length_keywords = dict.fromkeys(
            ("total_steps", "T_max", "total_iters"), steps if interval == "step" else epochs
        )
        scheduler = instantiate(spec, "scheduler", optimizer, **length_keywords)
        if not isinstance(scheduler, LRScheduler):
            raise ParingError(f"scheduler._target_ gave a {type(scheduler).__name__}, not a learning-rate scheduler")
        if isinstance(scheduler, ReduceLROnPlateau):
            # Not strict, since the training module steps this scheduler after each validation, and checks `monitor`.
            return {"scheduler": scheduler, "interval": "epoch", "monitor": monitor, "strict": False}
        return {"scheduler": scheduler, "interval": interval}
