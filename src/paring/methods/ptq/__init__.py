"""`quant=ptq`: quantization after training."""

from typing import Literal

from paring.callbacks.options import GRID_REHEARSAL, Grids, grid_keywords
from paring.plugins.method import BlockSolver, Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Positive


# `Grids` has the options that the quantization methods share, such as the numbers of bits.
class PtqOptions(Grids):
    rounding: Literal["auto", "sequential", "gptq", "nearest"] = option(
        "gptq",
        doc="`gptq` moves each column's error onto the rest, layer after layer; `sequential` adds the steps that "
        "`blocks` sets, for a language model; `auto` rounds while it calibrates, if that loses as little; `nearest`",
    )
    bias_correction: bool = option(False, doc="Move the mean of each channel's rounding error into its bias")
    max_divergence: Positive | None = option(
        None,
        doc="[How far](../export.md#precision-follows-damage-and-time) the model may move from the float one, on "
        "held-out samples; null: it is not measured",
        keyword=float | None,
    )


register(
    Method(
        "quant",
        "ptq",
        PtqOptions,
        f"{__name__}.callback.PTQ",
        training="none",  # the method is no reason for a run to train
        keywords=grid_keywords,  # the callback's keywords that come from other sections of the config
        # A large model is compressed block by block. This solver then takes the callback's place, unless the user has
        # limited quantization to some types of layer.
        solver=BlockSolver(
            f"{__name__}.blockwise.plan_rounding", covers=lambda section: not section.quantizable_layer_type
        ),
        # Before a long run, the method is tried on one batch with these cheap options.
        rehearsal={
            **GRID_REHEARSAL,
            "rounding": "nearest",
            "calibration": "minmax",
            "bias_correction": False,
            "max_divergence": None,
        },
    )
)
