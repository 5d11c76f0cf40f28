"""`quant=ptq`: quantization after training."""

from typing import Literal

from paring.callbacks.options import Grids, scan_size
from paring.options import option
from paring.registry import Method, register


class PtqOptions(Grids):
    rounding: Literal["gptq", "nearest"] = option("gptq", doc="Move each column's error onto the rest, or `nearest`")


register(Method("quant", "ptq", PtqOptions, f"{__name__}.callback.PTQ", training="none", keywords=scan_size))
