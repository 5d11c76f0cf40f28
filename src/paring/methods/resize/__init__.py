"""`resize=input`: the model takes images of the same size as before, but scales them down before its first layer."""

from paring.plugins.method import Method
from paring.plugins.options import Options, option
from paring.plugins.registry import register
from paring.plugins.values import Share


class ResizeOptions(Options):
    # A `Share` is a number between 0 and 1. `doc` is the option's line in the documentation.
    scale: Share = option(
        0.75,
        doc="The factor by which the images' height and width are scaled. For Whisper, the share that is kept of the "
        "silence with which it pads a clip",
    )


register(
    Method(
        "resize",
        "input",
        ResizeOptions,
        f"{__name__}.callback.InputResizing",
        exports=(f"{__name__}.callback.resize_input",),  # offered as `paring.resize_input`
        # The task and the target must allow inputs of other sizes. The value is what a message names as the cause.
        needs=lambda config: {"other sizes": "resize=input"},
    )
)
