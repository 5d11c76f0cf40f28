"""Making a model cheaper by scaling its input images down, before any other method compresses it.

The model takes images of the same size as before. A forward pre-hook scales them down on their way in.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from paring.callbacks.base import CompressionCallback
from paring.callbacks.order import Stage
from paring.errors import ParingError
from paring.graph.calls import copy_of, probe
from paring.graph.channels.edits import PlainCuts, remove_channels
from paring.graph.inputs import Inputs
from paring.graph.resolution import Windowed
from paring.layers.adoption import uncompiled
from paring.layers.folds import reestimate_bn
from paring.layers.recipe import recipe_of
from paring.methods.resize import ResizeOptions


def _apply_edit(model: nn.Module, instruction: str) -> None:
    """Resize the model as an instruction such as "input 160 160" says, and record that for its checkpoints.

    No channel is removed here. Paring keeps all edits of a model's structure in one list, which is named "channels"
    after the commonest edit. Likewise, `remove_channels` is the function that applies any of them.
    """
    # An edit has the form {module's name: {instruction: channels to remove}}. "" is torch's name for the whole model.
    edit: PlainCuts = {"": {instruction: []}}
    remove_channels(model, edit)
    recipe_of(model).setdefault("channels", []).append(edit)  # the recipe is the record that checkpoints store


def resize_input(model: nn.Module, example_input: Inputs, scale: float, batches: Iterable[Inputs] = ()) -> None:
    """Make the model scale its input images down bilinearly, to `scale` times the height and width of `example_input`.

    `example_input` is a tensor of [batch, channels, height, width]. Smaller images change the statistics of the
    activations, so if `batches` of inputs are given, the batch norms' running statistics are measured anew on them.
    For a model of speech, `scale` is the share that it keeps of the silence with which it pads a clip.
    """
    model = uncompiled(model)  # the module inside any `torch.compile` wrapper
    if not 0 < scale < 1:
        raise ParingError(f"resize.scale={scale} must be above 0 and below 1")
    if isinstance(model, Windowed):  # a model of speech, which pads each clip to a window of fixed length
        _apply_edit(model, f"window {max(round(scale * model.full_window), 1)}")
        return
    if not isinstance(example_input, Tensor) or example_input.dim() != 4:
        raise ParingError("resizing needs a model that takes one tensor of images, or a model of speech")
    height = max(round(scale * example_input.shape[2]), 1)
    width = max(round(scale * example_input.shape[3]), 1)
    trial = copy_of(model)  # a copy is resized first, so that a refusal leaves the model as it was
    _apply_edit(trial, f"input {height} {width}")
    try:
        # `probe` runs a model in evaluation mode, and returns all of its outputs as one vector.
        keeps_output_shape = probe(trial, example_input).shape == probe(model, example_input).shape
    except Exception:  # the forward is the user's code, which may raise anything
        keeps_output_shape = False
    if not keeps_output_shape:
        raise ParingError(f"the model does not give its usual output at {height} x {width}, so it cannot be resized")
    _apply_edit(model, f"input {height} {width}")
    if batches:
        reestimate_bn(model, batches)


class InputResizing(CompressionCallback[ResizeOptions]):
    """Calls `resize_input` before training. A teacher for distillation still gets the images at their full size."""

    stage = Stage.RESIZE  # its place in the order in which the methods act: just after the teacher has been copied
    declared = ResizeOptions  # the class of `self.options`
    positional = ("scale",)  # the option that may be passed without a keyword

    def apply(self) -> None:  # called once, before training
        """Resize the model. The run's `context` supplies an example input, and the batches for the batch norms."""
        resize_input(self.model, self.context.example, self.options.scale, batches=self.context.inputs)
