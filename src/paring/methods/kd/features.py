"""A model's last feature map, the one that it pools or picks a token from, and which channels two such maps share."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from paring.graph.calls import call
from paring.graph.inputs import Inputs

_POOLINGS = ("mean", "amax", "__getitem__", "pool1d", "pool2d", "pool3d")
_LEAST_CORRELATION = 0.3


class LastMap(TorchFunctionMode):
    """Sees the forward passes within it. A hook would not do: a quantized model calls no container."""

    rows: Tensor | None = None
    """[batch, positions, channels]"""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").endswith(_POOLINGS) and args and isinstance(result, Tensor):
            x = args[0]
            if x.dim() > 2 and x.is_floating_point() and not isinstance(x, nn.Parameter) and result.dim() > 1:
                left = [axis for axis in range(1, result.dim()) if result.shape[axis] != 1]
                likely = (1, -1) if x.dim() > 3 else (-1, 1)
                axis = next((a for a in likely if len(left) == 1 and x.shape[a] == result.shape[left[0]]), 0)
                if axis and (x.shape[1:].numel() > x.shape[axis] or "pool" in func.__name__):
                    self.rows = x.movedim(axis, -1).flatten(1, -2)
        return result

    def watch(self, model: nn.Module) -> list[RemovableHandle]:
        """Be entered during each of the model's forward passes."""
        passes = ExitStack()

        def enter(*_: object) -> None:
            passes.enter_context(self)

        return [
            model.register_forward_pre_hook(enter),
            model.register_forward_hook(lambda *_: passes.close(), always_call=True),
        ]


def with_last_map(model: nn.Module, inputs: Inputs) -> tuple[Any, Tensor | None]:
    with LastMap() as seen:
        return call(model, inputs), seen.rows


def _alike(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Maps of different sizes are compared by their means."""
    return (ours, theirs) if ours.shape[1] == theirs.shape[1] else (ours.mean(1, True), theirs.mean(1, True))


def matching_channels(ours: Tensor, theirs: Tensor) -> Tensor:
    """[2, pairs]: each of our channels that follows one of theirs, and that one. It undoes any cut or reordering."""
    first, second = (
        F.normalize(rows - rows.mean(0), dim=0) for rows in (x.flatten(0, 1).float() for x in _alike(ours, theirs))
    )
    best = (first.T @ second).max(1)
    own = (best.values > _LEAST_CORRELATION).nonzero()[:, 0]
    return torch.stack([own, best.indices[own]]).cpu()


def feature_loss(ours: Tensor, theirs: Tensor, pairs: Tensor) -> Tensor:
    """The squared error, as a share of the teacher's energy."""
    student, teacher = (
        x.index_select(2, index.to(x.device)).float() for x, index in zip(_alike(ours, theirs), pairs, strict=True)
    )
    return F.mse_loss(student, teacher) / teacher.square().mean().clamp_min(1e-12)
