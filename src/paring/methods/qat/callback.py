"""Quantization-aware training (QAT), with ranges that are observed from the tensors and not learned."""

from paring.calibration.rounding import round_in_turn
from paring.callbacks.grids import Quantization
from paring.methods.qat import QatOptions


class QAT(Quantization[QatOptions]):
    """Simulates quantization during training, so that the weights adapt to it."""

    declared = QatOptions  # the class of `self.options`

    def apply(self) -> None:  # called once, before training
        super().apply()  # adds the quantizers, and calibrates them
        # If the weights' ranges never change, the weights are first rounded layer by layer. Training then starts from
        # the result that post-training quantization would give.
        if self.options.weight_quantize_type == "fixed":
            round_in_turn(self.model, self.context.inputs, scratch=self.context.scratch, progress=self.context.progress)
