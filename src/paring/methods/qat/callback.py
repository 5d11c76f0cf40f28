"""Training through observed ranges."""

from paring.callbacks.grids import Quantization
from paring.methods.qat import QatOptions


class QAT(Quantization[QatOptions]):
    """Quantization-aware training."""

    declared = QatOptions
