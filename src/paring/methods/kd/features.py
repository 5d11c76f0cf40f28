"""Finding a model's last feature map, and matching the channels of two such maps.

The last feature map is the tensor that the model pools, or from which it picks a token. Where two maps are compared,
`ours` is the student's and `theirs` is the teacher's, and each is [batch, positions, channels].
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paring.graph.calls import call
from paring.graph.inputs import Inputs

# The endings of the names of the functions that pool. `__getitem__` picks a token, as in `x[:, 0]`.
_POOLINGS = ("mean", "amax", "__getitem__", "pool1d", "pool2d", "pool3d")
_LEAST_CORRELATION = 0.3  # two channels count as the same if their correlation is above this
OutputAndMap = tuple[Any, Tensor | None]
"""A model's output, and its last feature map if that was recorded."""


def _channel_axis(x: Tensor, pooled: Tensor) -> int | None:
    """Return the channel axis of `x`, 1 or -1: the only one besides the batch that survives in `pooled`, or None."""
    sizes = [size for size in pooled.shape[1:] if size != 1]
    # Images tend to have their channels first, and sequences last.
    likeliest_first = (1, -1) if x.dim() > 3 else (-1, 1)
    for axis in likeliest_first:
        if sizes == [x.shape[axis]]:
            return axis
    return None


class LastMapRecorder(TorchFunctionMode):
    """Records the last feature map of each forward pass that runs while this mode is active.

    It watches torch's functions. A hook on a container module would not work, since a quantized model never calls its
    containers.
    """

    last_map: Tensor | None = None
    """The map, as [batch, positions, channels]."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").endswith(_POOLINGS) and args and isinstance(result, Tensor):
            x = args[0]
            if x.dim() > 2 and x.is_floating_point() and not isinstance(x, nn.Parameter):
                axis = _channel_axis(x, result)
                if axis is None:
                    return result
                has_several_positions = x.shape[1:].numel() > x.shape[axis]
                # A map with only one position counts if a function such as `avg_pool2d` reads it, but not if a mean or
                # an index does.
                if has_several_positions or "pool" in func.__name__:
                    self.last_map = x.movedim(axis, -1).flatten(1, -2)
        return result

    def watch(self, model: nn.Module) -> None:
        """Enter this mode during each of the model's forward passes, until its `hooks` are removed."""
        passes = ExitStack()  # it keeps the mode entered from the first hook until the second

        def enter(*_: object) -> None:
            passes.enter_context(self)

        self.hooks = [
            model.register_forward_pre_hook(enter),
            model.register_forward_hook(lambda *_: passes.close(), always_call=True),
        ]


def output_and_last_map(model: nn.Module, inputs: Inputs) -> OutputAndMap:
    """Return the model's output, and its last feature map if it has one."""
    with LastMapRecorder() as recorder:
        return call(model, inputs), recorder.last_map


def _comparable(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two maps, or their means over the positions if they have different numbers of positions."""
    if ours.shape[1] == theirs.shape[1]:
        return ours, theirs
    return ours.mean(1, keepdim=True), theirs.mean(1, keepdim=True)


def matching_channels(ours: Tensor, theirs: Tensor) -> Tensor:
    """Pair each of our channels with the one of theirs that it correlates with best, if the correlation is high enough.

    The result is [2, pairs], with our channels in the first row. So the maps can be compared after any cut or
    reordering.
    """

    def standardized(x: Tensor) -> Tensor:
        """Give each channel a mean of 0 and a length of 1, so that the product of two is their correlation."""
        rows = x.flatten(0, 1).float()
        return F.normalize(rows - rows.mean(0), dim=0)

    ours, theirs = map(standardized, _comparable(ours, theirs))
    best = (ours.T @ theirs).max(1)
    matched = (best.values > _LEAST_CORRELATION).nonzero()[:, 0]
    return torch.stack([matched, best.indices[matched]]).cpu()


def feature_loss(ours: Tensor, theirs: Tensor, pairs: Tensor) -> Tensor:
    """Return the squared error in the paired channels, divided by the mean square of the teacher's values."""
    ours, theirs = _comparable(ours, theirs)
    student = ours.index_select(2, pairs[0].to(ours.device)).float()
    teacher = theirs.index_select(2, pairs[1].to(theirs.device)).float()
    return F.mse_loss(student, teacher) / teacher.square().mean().clamp_min(1e-12)
