"""`ema=ema`: a moving average of the weights."""

from paring.plugins.method import Method
from paring.plugins.options import Options, option
from paring.plugins.registry import register
from paring.plugins.values import Sparsity, Unit


class EmaOptions(Options):
    # The types only give the bounds: `Sparsity` is from 0 to below 1, and `Unit`, for a Python keyword, also allows 1.
    decay: Sparsity = option(0.999, doc="The share of the old average that each step keeps", keyword=Unit)
    warmup: bool = option(True, doc="Start with a lower decay, which at step t is min(`decay`, (1 + t) / (10 + t))")


register(
    Method(
        "ema",
        "ema",
        EmaOptions,
        f"{__name__}.callback.EMA",
        training="needed",
        needs=lambda config: {"whole model": "ema=ema"},  # so it cannot run block by block; the value names the cause
    )
)
