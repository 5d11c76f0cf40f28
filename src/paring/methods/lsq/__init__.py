"""`quant=lsq`: learned scales."""

from typing import Literal

from paring.callbacks.options import GRID_REHEARSAL, Grids, RangeMethod, grid_keywords
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


class LsqOptions(Grids):
    calibration: RangeMethod = option("mse", doc="How the first scales are chosen, as in [PTQ](ptq.md)")
    weight_quantize_type: str = option("learned", config=False, keyword=Literal["learned"])
    activation_quantize_type: str = option("learned", config=False, keyword=Literal["learned"])


register(
    Method("quant", "lsq", LsqOptions, f"{__name__}.callback.LSQ", keywords=grid_keywords, rehearsal=GRID_REHEARSAL)
)
