"""Lowering the resolution before the other steps."""

from collections.abc import Iterable

from torch import Tensor, nn

from paring.callbacks.base import CompressionCallback
from paring.callbacks.order import Stage
from paring.errors import ParingError
from paring.graph.calls import copy_of, probe
from paring.graph.channels.edits import PlainCuts, remove_channels
from paring.graph.inputs import Inputs
from paring.layers.adoption import uncompiled
from paring.layers.folds import reestimate_bn
from paring.layers.recipe import recipe_of
from paring.methods.resize import ResizeOptions


def resize_input(model: nn.Module, example_input: Inputs, scale: float, batches: Iterable[Inputs] = ()) -> None:
    """Make the model scale its input images bilinearly by `scale`, and re-estimate its batch norms on `batches`."""
    model = uncompiled(model)
    if not isinstance(example_input, Tensor) or example_input.dim() != 4:
        raise ParingError("resizing needs a model that takes one tensor of images")
    if not 0 < scale < 1:
        raise ParingError(f"resize.scale={scale} must be above 0 and below 1")
    height, width = (max(round(scale * side), 1) for side in example_input.shape[2:])
    # The model's recipe, from which a checkpoint rebuilds it, stores a resize among the cuts of channels. So it has
    # their form, {module name: {edit: channels}}, and `remove_channels` applies it. The name "" is the whole model's.
    resize: PlainCuts = {"": {f"input {height} {width}": []}}
    trial = copy_of(model)  # a copy is resized first, so that a refusal leaves the model as it was
    remove_channels(trial, resize)
    try:
        keeps_output_shape = probe(trial, example_input).shape == probe(model, example_input).shape
    except Exception:  # the forward is the user's code, which may raise anything
        keeps_output_shape = False
    if not keeps_output_shape:
        raise ParingError(f"the model does not give its usual output at {height} x {width}, so it cannot be resized")
    remove_channels(model, resize)
    recipe_of(model).setdefault("channels", []).append(resize)
    if batches:
        reestimate_bn(model, batches)


class InputResizing(CompressionCallback[ResizeOptions]):
    """Calls `resize_input` before training. A teacher for distillation still gets the images at their full size."""

    stage = Stage.RESIZE
    declared = ResizeOptions
    positional = ("scale",)

    def apply(self) -> None:
        resize_input(self.model, self.context.example, self.options.scale, self.context.inputs)
