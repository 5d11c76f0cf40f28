"""`quant=qat`: quantization-aware training."""

from typing import Literal

from paring.callbacks.options import GRID_REHEARSAL, Grids, grid_keywords
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Unit


# `Grids` has the options that the quantizers share, such as the numbers of bits. Each `doc` follows the default in the
# option's documentation, which is why it may start with "Or". With `keyword=str`, a caller in Python may pass any text.
class QatOptions(Grids):
    weight_quantize_type: Literal["abs_max", "channel_wise_abs_max", "moving_average_abs_max", "fixed"] = option(
        "channel_wise_abs_max",
        doc="Or `abs_max` or `moving_average_abs_max`, for the whole weight; or `fixed`",
        keyword=str,
    )
    activation_quantize_type: Literal["moving_average_abs_max", "abs_max", "fixed"] = option(
        "moving_average_abs_max",
        doc="Or `abs_max`, computed on every batch, in the export too; or `fixed`",
        keyword=str,
    )
    moving_rate: Unit = option(0.9, doc="Of the moving average")


# `keywords` derives the callback's keywords from other sections of the config. `rehearsal` has the cheap options with
# which the method is tried on one batch before a long run.
register(
    Method("quant", "qat", QatOptions, f"{__name__}.callback.QAT", keywords=grid_keywords, rehearsal=GRID_REHEARSAL)
)
