"""Training through observed ranges."""

from paring.calibration.rounding import round_in_turn
from paring.callbacks.grids import Quantization
from paring.methods.qat import QatOptions


class QAT(Quantization[QatOptions]):
    """Simulates quantization during training, so that the weights adapt to it."""

    declared = QatOptions

    def apply(self) -> None:
        super().apply()
        if self.options.weight_quantize_type == "fixed":  # so training starts where PTQ ends
            round_in_turn(self.model, self.context.inputs, scratch=self.context.scratch, progress=self.context.progress)
