"""Calibrating and rounding when training ends."""

from paring.callbacks.grids import LateQuantization
from paring.methods.ptq import PtqOptions
from paring.solvers.calibration import round_weights


class PTQ(LateQuantization[PtqOptions]):
    """Post-training quantization: any training runs in float, and the grids are fitted when it ends."""

    declared = PtqOptions

    def finish(self) -> None:
        self.calibrate()
        if self.options.rounding == "gptq":
            round_weights(self.model, self.context.inputs)
