"""Models that look at less of their input: at smaller images, or at a shorter window of audio."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import nn


@dataclass
class Resize:
    """A forward pre-hook of the whole model, which scales its images to this size."""

    height: int
    width: int

    def __call__(self, model: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return F.interpolate(args[0], (self.height, self.width), mode="bilinear"), *args[1:]


def resize_of(model: nn.Module) -> Resize | None:
    """Return the model's `Resize` hook, if it has one."""
    return next((hook for hook in model._forward_pre_hooks.values() if isinstance(hook, Resize)), None)


def set_resolution(model: nn.Module, height: int, width: int) -> None:
    """Make the model scale its images to this size."""
    if resize := resize_of(model):
        resize.height, resize.width = height, width
    else:
        model.register_forward_pre_hook(Resize(height, width))


class Windowed(nn.Module):
    """A model that pads a short input to a fixed window, as Whisper does. Resizing it leaves out some padding."""

    full_window: int
    """The number of steps, such as audio frames, to which the model pads an input."""
    window: int
    """How many of those steps it computes for an empty input. An input's own steps are never left out."""
