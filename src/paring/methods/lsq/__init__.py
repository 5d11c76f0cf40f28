"""`quant=lsq`: quantization-aware training in which the quantizers' scales are learned too."""

from typing import Literal

from paring.callbacks.options import GRID_REHEARSAL, Grids, RangeMethod, grid_keywords
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


# `Grids` has the options that the quantization methods share, such as the numbers of bits.
class LsqOptions(Grids):
    calibration: RangeMethod = option("mse", doc="How the first scales are chosen, as in [PTQ](ptq.md)")
    # These two are no keys of the config. In Python they may be passed as keywords, but only as "learned".
    weight_quantize_type: str = option("learned", config=False, keyword=Literal["learned"])
    activation_quantize_type: str = option("learned", config=False, keyword=Literal["learned"])


# `rehearsal` holds the cheap options with which the method is tried on one batch before a long run.
register(
    Method("quant", "lsq", LsqOptions, f"{__name__}.callback.LSQ", keywords=grid_keywords, rehearsal=GRID_REHEARSAL)
)
