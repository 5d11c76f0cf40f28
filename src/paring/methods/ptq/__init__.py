"""`quant=ptq`: quantization after training."""

from typing import Literal

from paring.callbacks.options import GRID_REHEARSAL, Grids, grid_keywords
from paring.options import option
from paring.registry import Method, register


class PtqOptions(Grids):
    rounding: Literal["auto", "sequential", "gptq", "nearest"] = option(
        "gptq",
        doc="`gptq` moves each column's error onto the rest; `sequential` does so layer after layer; "
        "`auto` does so while it calibrates, if that loses as little; `nearest`",
    )
    bias_correction: bool = option(False, doc="Move the mean of each channel's rounding error into its bias")


register(
    Method(
        "quant",
        "ptq",
        PtqOptions,
        f"{__name__}.callback.PTQ",
        training="none",
        keywords=grid_keywords,
        rehearsal={**GRID_REHEARSAL, "rounding": "nearest", "calibration": "minmax", "bias_correction": False},
    )
)
