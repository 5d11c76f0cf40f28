"""Choosing the masks before any training."""

from paring.callbacks.restarts import RestartingPruning
from paring.layers.folds import reestimate_bn
from paring.methods.init import InitOptions

_SYNFLOW_ITERATIONS = 100  # the default number of iterations for the score "synflow", as in its paper


class PruningAtInit(RestartingPruning[InitOptions]):
    """Prunes the untrained weights by their scores, and trains the remaining ones under a fixed mask.

    With several `iterations`, each one keeps the same share of the weights that are still left (Tanaka et al., 2020).
    """

    declared = InitOptions  # the class of `self.options`

    def apply(self) -> None:  # called once, before training
        is_synflow = self.options.score == "synflow"
        super().apply()  # gives the layers their masks
        weights = self.initial_weights()
        self.load(weights)  # the model may have been trained, and the scores are those of the untrained weights
        if not is_synflow:
            # With fresh statistics in the batch norms, a score sees the gradients of the first training steps.
            reestimate_bn(self.model, self.context.inputs)
        iteration_count = self.options.iterations or (_SYNFLOW_ITERATIONS if is_synflow else 1)
        # The loop does all the iterations but the last. `step` only seeds the random numbers that a score may draw.
        for done in range(1, iteration_count):
            self.set_masks(self.masks_at(self.sparsity_after(done, iteration_count), step=done))
        # This also makes any control experiment that the options ask for, such as shuffling the masks.
        self.set_final_masks(self.masks_at(self.options.sparsity, step=0), weights)
