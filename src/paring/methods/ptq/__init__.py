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
        doc="How the weights are rounded. `nearest`: each by itself; `gptq`: column by column, moving each column's "
        "error onto the rest; `sequential`: `gptq`, and for a language model also the steps that the section "
        "`blocks` sets; `auto`: `gptq` in the same pass as the calibration where that is possible, and otherwise "
        "`sequential`",
    )
    bias_correction: bool = option(False, doc="Move the mean of each channel's rounding error into its bias")
    max_divergence: Positive | None = option(
        None,
        doc="[How far](../export.md#precision-follows-damage-and-time) the outputs may move from the float model's, "
        "on held-out samples; null: that is not measured",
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
