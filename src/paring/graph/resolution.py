"""A model that scales its images down before it looks at them."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Resize:
    """A forward pre-hook of the whole model."""

    height: int
    width: int

    def __call__(self, model: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x: Tensor = args[0]
        return F.interpolate(x, (self.height, self.width), mode="bilinear"), *args[1:]


def resize_of(model: nn.Module) -> Resize | None:
    return next((hook for hook in model._forward_pre_hooks.values() if isinstance(hook, Resize)), None)


def set_resolution(model: nn.Module, height: int, width: int) -> None:
    if (earlier := resize_of(model)) is None:
        model.register_forward_pre_hook(Resize(height, width))
    else:
        earlier.height, earlier.width = height, width
