"""The callback of `quant=ptq`, which calibrates the quantizers' ranges and rounds the weights when training ends."""

import math
from collections.abc import Sequence
from functools import partial

from paring.calibration.damage import HeldOut, divergence_for, set_aside
from paring.calibration.ranges import calibrate
from paring.calibration.rounding import OnePassRounding, round_in_turn, rounds_in_one_pass
from paring.callbacks.grids import LateQuantization
from paring.errors import warn
from paring.graph.inputs import Inputs
from paring.layers.grids import in_float
from paring.methods.ptq import PtqOptions


class PTQ(LateQuantization[PtqOptions]):
    """Post-training quantization: any training runs in float, and the model is calibrated and rounded when it ends.

    With `max_divergence`, the distance of its outputs from the float model's is measured on held-out batches. To keep
    that within the limit, layers may be "widened", which means left in float, unless the user has fixed their bits.
    """

    declared = PtqOptions  # the class of `self.options`

    def finish(self) -> None:  # called once, after training
        options = self.options
        limit = math.inf if options.max_divergence is None else options.max_divergence
        batches = self.context.inputs
        held_out = None
        if limit < math.inf:
            calibration_batches, held_out_batches = set_aside(batches)
            if self.may_widen():  # otherwise the measurement decides nothing, and calibration gets every sample
                batches = calibration_batches
            with in_float(self.model):  # with the quantizers switched off, `HeldOut` records the float model's outputs
                held_out = HeldOut(self.model, held_out_batches, divergence_for(self.context.task))
        # `_calibrate_and_round` uses this for `rounding=auto`, to do both in a single pass over the batches.
        one_pass = OnePassRounding(options.calibration, options.percentile, bias_correction=options.bias_correction)
        # This calls `_calibrate_and_round`, and calls it again whenever it changes which layers are in float.
        distance = self.choose_precision(partial(self._calibrate_and_round, batches, one_pass), held_out, limit)
        if held_out is not None and distance > limit:
            if self.may_widen():
                advice = "Try quant=qat, more calibration.samples, or quant.exclude for the layers that matter most"
            else:
                advice = "The widths are as you set them. Leave them unset for Paring to widen what does the harm"
            warn(
                f"quantization leaves a {held_out.divergence.name} of {distance:.3g} from the float model, "
                f"above quant.max_divergence={limit:g}. {advice}."
            )

    def _calibrate_and_round(self, batches: Sequence[Inputs], one_pass: OnePassRounding) -> None:
        """Calibrate the ranges and round the weights."""
        model = self.model
        options = self.options
        if options.rounding == "auto" and rounds_in_one_pass(model):
            one_pass(model, batches)  # which rounds while it calibrates
            return
        calibrate(model, batches, method=options.calibration, percentile=options.percentile)
        # A calibrated quantizer rounds to the nearest value by itself. Anything more takes a pass through the layers.
        if options.rounding != "nearest" or options.bias_correction:
            round_in_turn(
                model,
                batches,
                rounding=options.rounding != "nearest",
                bias_correction=options.bias_correction,
                scratch=self.context.scratch,
                progress=self.context.progress,
            )
