"""Calibrating and rounding when training ends."""

from paring.calibration.ranges import calibrate
from paring.calibration.rounding import round_in_turn, round_weights
from paring.callbacks.grids import LateQuantization
from paring.methods.ptq import PtqOptions


class PTQ(LateQuantization[PtqOptions]):
    """Post-training quantization: any training runs in float, and the grids are fitted when it ends."""

    declared = PtqOptions

    def finish(self) -> None:
        model, context, options = self.model, self.context, self.options
        calibrate(model, context.inputs, method=options.calibration, percentile=options.percentile)
        if options.rounding == "gptq":
            round_weights(model, context.inputs, bias_correction=options.bias_correction)
        elif options.rounding == "sequential" or options.bias_correction:
            round_in_turn(
                model,
                context.inputs,
                rounding=options.rounding == "sequential",
                bias_correction=options.bias_correction,
                scratch=context.scratch,
                progress=context.progress,
            )
