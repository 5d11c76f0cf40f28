"""`quant=custom`: an observer, a rounding rule or a callback of your own."""

from typing import Any

from paring.callbacks.options import GRID_REHEARSAL, Grids, Keywords, grid_keywords
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


# `Grids` has the options that the quantization methods share, such as the numbers of bits.
class CustomQuantOptions(Grids):
    # With `keyword=Any`, a caller in Python may pass the object itself.
    target: str = option(
        doc="The import path of an observer `f(values)`, of a rounding rule `f(levels)`, or of a `CompressionCallback`",
        keyword=Any,
    )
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
