"""The callback of `prune=asp`, which keeps N of every M weights under masks that are chosen once."""

from paring.callbacks.masks import PatternedPruning
from paring.graph.trees import first_tensor
from paring.methods.asp import AspOptions

# The option `refit` corrects the kept weights by least squares. It does so on the first batches of calibration data,
# up to this many input values or this many samples, whichever is more data.
_REFIT_VALUES = 1 << 22
_REFIT_SAMPLES = 128


class ASP(PatternedPruning[AspOptions]):
    """Sets N:M masks before training and keeps them.

    With `refit` and the default `score`, which is the magnitude, the refit both chooses the masks and corrects the kept
    weights. Otherwise the score chooses the masks, and a refit only corrects the weights.
    """

    declared = AspOptions  # the class of `self.options`

    def apply(self) -> None:  # called once, before training
        super().apply()  # reorders the channels to suit the pattern, if the option `permute` asks for that
        if not self.options.refit or self.options.score != "magnitude":
            # `open_masks` gives the layers masks, and returns those layers.
            self.set_masks(self.open_masks(), self.options.score)
        if self.options.refit:
            batches = self.context.inputs
            first_batch = first_tensor(batches[0])
            batch_count = max(_REFIT_VALUES // first_batch.numel(), _REFIT_SAMPLES // len(first_batch), 1)
            # This is a quick run of the second-order solver. It samples `positions` output positions of each layer, and
            # does not fit a layer that has fewer than `min_samples` of them for each of its inputs.
            self.prune_and_refit(batches[:batch_count], iterations=20, positions=1 << 15, min_samples=1)
