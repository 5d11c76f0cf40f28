"""`quant=custom`: an observer, a rounding rule or a callback of your own."""

from typing import Any

from paring.callbacks.options import GRID_REHEARSAL, Grids, Keywords, grid_keywords
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


# `Grids` has the options that the quantization methods share, such as the numbers of bits.
class CustomQuantOptions(Grids):
    # A function of `values` is an observer, and a function of `levels` is a rounding rule. Those are the names of their
    # parameters. The config gives an import path, and in Python the object itself may be passed.
    target: str = option(doc="A function of `values` or of `levels`, or a `CompressionCallback`", keyword=Any)
    arguments: Keywords | None = option(None, config=False)  # further keywords for `target`, in Python only


register(
    Method(
        "quant",
        "custom",
        CustomQuantOptions,
        f"{__name__}.callback.CustomQuantization",
        training="none",  # the method is no reason for a run to train
        keywords=grid_keywords,  # the callback's keywords that come from other sections of the config
        rehearsal=GRID_REHEARSAL,  # cheap options, with which the method is tried on one batch before a long run
    )
)
