"""Calibrating and rounding when training ends."""

from paring.calibration.ranges import calibrate
from paring.calibration.rounding import calibrate_and_round, round_in_turn, round_weights, rounds_in_one_pass
from paring.callbacks.grids import LateQuantization
from paring.methods.ptq import PtqOptions


class PTQ(LateQuantization[PtqOptions]):
    """Post-training quantization: any training runs in float, and the grids are fitted when it ends."""

    declared = PtqOptions

    def finish(self) -> None:
        model, context, options = self.model, self.context, self.options
        if options.rounding == "auto" and rounds_in_one_pass(model):
            ranges = options.calibration, options.percentile
            calibrate_and_round(model, context.inputs, *ranges, bias_correction=options.bias_correction)
            return
        calibrate(model, context.inputs, method=options.calibration, percentile=options.percentile)
        if options.rounding == "gptq":
            round_weights(model, context.inputs, bias_correction=options.bias_correction)
        elif options.rounding != "nearest" or options.bias_correction:
            round_in_turn(
                model,
                context.inputs,
                rounding=options.rounding != "nearest",
                bias_correction=options.bias_correction,
                scratch=context.scratch,
                progress=context.progress,
            )
