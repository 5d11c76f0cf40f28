"""Moving a model to the faster channels-last layout, where that cannot break it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paring.graph.calls import call, copy_of, probe, same_output, training_without_statistics
from paring.graph.inputs import Inputs
from paring.graph.modes import Watcher, function_name
from paring.system.seeding import kept_generators

_STRIDE_DEPENDENT = ("view", "view_as", "as_strided", "view_as_complex")  # functions that depend on the memory layout
_WIDEST_VECTOR = 16  # values in a CPU's vector register


def over_batch(reduce: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    """Return `reduce(x, 0)`, a reduction over the batch.

    A channels-last tensor is reduced with its axes in the order in which they lie in memory, which is several times as
    fast on a CPU.
    """
    if x.dim() > 2 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous():
        return reduce(x.movedim(1, -1), 0).movedim(-1, 0)
    return reduce(x, 0)


def needs_plain_layout(layer: nn.Module) -> bool:
    """Return whether the layer is a strided 1 x 1 conv with fewer input channels per group than a CPU's vector holds.

    On a CPU, computing the weight gradient of such a conv in channels-last overruns a buffer. The gradient is then
    wrong, or the process crashes (oneDNN's issue 6035).
    """
    if not isinstance(layer, nn.Conv2d) or layer.kernel_size != (1, 1) or layer.stride == (1, 1):
        return False
    return layer.in_channels // layer.groups < _WIDEST_VECTOR


def _runs_channels_last(model: nn.Module, example: Tensor) -> bool:
    """Return whether a channels-last copy gives the same output, and no operator depends on a feature map's strides.

    Equal outputs alone are not enough, because the strides that reach a `view` vary with the batch and with
    compression. The forward is watched both in evaluation and in training.
    """
    uses_strides = False

    def note(func: object, args: Any, _: object) -> None:
        nonlocal uses_strides
        # A tensor with four axes is taken for a feature map. `x.view(dtype)` is left out, since it changes the type and
        # not the shape.
        if function_name(func) in _STRIDE_DEPENDENT and args[0].dim() == 4 and not isinstance(args[-1], torch.dtype):
            # With a single channel or a single pixel, both layouts are the same in memory.
            uses_strides |= args[0].shape[1] > 1 and args[0].shape[2:].numel() > 1

    trial = copy_of(model)
    with Watcher(note, keywords=False):  # calls `note` after each torch function
        expected = probe(trial, example)  # the output in evaluation, as one vector
        if uses_strides or not same_output(expected, probe(trial.to(memory_format=torch.channels_last), example)):
            return False
        with training_without_statistics(trial), torch.no_grad():
            call(trial, example)  # only so that `note` sees the forward of training too
    return not uses_strides


def faster_layout(model: nn.Module, example: Inputs) -> torch.memory_format:
    """Move the model to channels-last if it is sure to run that way, and return the layout that it then has."""
    # Keep the plain layout if the input is no batch of images, or a weight has five axes, on which `to` would fail.
    if (
        not isinstance(example, Tensor)
        or example.dim() != 4
        or any(parameter.dim() > 4 for parameter in model.parameters())
    ):
        return torch.contiguous_format
    # One layer that needs the plain layout rules out channels-last, unless it is a compressed layer, which switches to
    # the plain layout by itself. Such a layer is recognised by its method `operate`.
    safe = not any(needs_plain_layout(layer) and not hasattr(layer, "operate") for layer in model.modules())
    with kept_generators():  # restores the random generators, from which the training forward may draw
        try:
            safe = safe and _runs_channels_last(model, example.contiguous(memory_format=torch.channels_last))
        except Exception:  # the forward is the user's code, and may need more arguments in training
            safe = False
    layout = torch.channels_last if safe else torch.contiguous_format
    model.to(memory_format=layout)
    return layout
