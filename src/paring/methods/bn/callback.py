"""The callback that measures the running means and variances of the batch norms (BN) anew, on calibration data."""

from paring.callbacks.base import CompressionCallback
from paring.callbacks.order import Stage
from paring.layers.folds import reestimate_bn
from paring.methods.bn import BnOptions


class BNReestimation(CompressionCallback[BnOptions]):
    """Re-estimates the BN statistics.

    With the option `after_pruning`, it does so before training, once the pruning methods have been applied. With
    `at_end`, it does so when training has ended, after any post-training quantization.
    """

    stage = Stage.REESTIMATE  # its place in the order in which the methods act
    declared = BnOptions  # the class of `self.options`

    def apply(self) -> None:  # called once, before training
        if self.options.after_pruning:
            reestimate_bn(self.model, self.context.inputs)

    def finish(self) -> None:  # called once, after training
        if self.options.at_end:
            reestimate_bn(self.model, self.context.inputs)
