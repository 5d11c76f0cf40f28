"""The callback of `quant=lsq`, which trains the quantizers' scales along with the weights."""

from paring.callbacks.grids import Quantization
from paring.methods.lsq import LsqOptions


class LSQ(Quantization[LsqOptions]):
    """Trains like QAT, with learned scales (Esser et al., 2020): one for each weight channel and each activation."""

    declared = LsqOptions  # the class that declares this callback's options
