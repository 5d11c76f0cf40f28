"""Training through observed ranges."""

from abc import ABC
from typing import Any

from paring.callbacks.grids import Quantization
from paring.methods.qat import QatOptions


class QAT(Quantization[QatOptions], ABC):
    """Quantization-aware training."""

    declared = QatOptions

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """`LSQ` and `PTQ` count as one of these."""
        return (cls is QAT and issubclass(other, Quantization)) or NotImplemented
