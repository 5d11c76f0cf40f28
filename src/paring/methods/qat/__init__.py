"""`quant=qat`: quantization-aware training."""

from typing import Literal

from paring.callbacks.options import GRID_REHEARSAL, Grids, grid_keywords
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Unit


# `Grids` has the options that the quantization methods share, such as the numbers of bits.
# `keyword=str` types the callback's keyword as a plain string.
class QatOptions(Grids):
    weight_quantize_type: Literal["abs_max", "channel_wise_abs_max", "moving_average_abs_max", "fixed"] = option(
        "channel_wise_abs_max",
        doc="How a weight's range is set. `channel_wise_abs_max`: the largest magnitude in each output channel; "
        "`abs_max`: that in the whole weight; `moving_average_abs_max`: a moving average of `abs_max`; `fixed`: "
        "once, by calibration",
        keyword=str,
    )
    activation_quantize_type: Literal["moving_average_abs_max", "abs_max", "fixed"] = option(
        "moving_average_abs_max",
        doc="How an activation's range is set. `abs_max`: the largest magnitude in each batch, in the exported file "
        "too; `moving_average_abs_max`: a moving average of that; `fixed`: once, by calibration",
        keyword=str,
    )
    moving_rate: Unit = option(0.9, doc="The decay of the moving average in `moving_average_abs_max`")


# `keywords` derives the callback's keywords from other sections of the config. `rehearsal` has the cheap options with
# which the method is tried on one batch before a long run.
register(
    Method("quant", "qat", QatOptions, f"{__name__}.callback.QAT", keywords=grid_keywords, rehearsal=GRID_REHEARSAL)
)
