"""Choosing the masks before any training."""

from paring.callbacks.restarts import RestartingPruning
from paring.layers.folds import reestimate_bn
from paring.layers.masks import open_masks
from paring.methods.init import InitOptions

_SYNFLOW_ITERATIONS = 100


class PruningAtInit(RestartingPruning[InitOptions]):
    """Prunes the untrained weights by their scores, and trains the remaining ones under a fixed mask.

    With several `iterations`, each one keeps the same share of the weights that are still left (Tanaka et al., 2020).
    """

    declared = InitOptions

    def apply(self) -> None:
        options = self.options
        open_masks(self.model, self.layers(), regrow=True)
        weights = self.initial_weights()
        self.load(weights)
        if options.score != "synflow":  # with fresh statistics, the gradients are those of the first training steps
            reestimate_bn(self.model, self.context.inputs)
        count = options.iterations or (_SYNFLOW_ITERATIONS if options.score == "synflow" else 1)
        for done in range(1, count):
            self.set_masks(self.masks_at(1 - (1 - options.sparsity) ** (done / count), done))
        self.set_final_masks(self.masks_at(options.sparsity, step=0), weights)
