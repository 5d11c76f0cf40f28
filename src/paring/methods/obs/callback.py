"""Pruning before training by the Optimal Brain Surgeon, which refits the kept weights to make up for the others."""

from paring.callbacks.masks import PatternedPruning
from paring.layers.accounts import masked_share
from paring.methods.obs import ObsOptions


class SecondOrderPruning(PatternedPruning[ObsOptions]):
    """Prunes before training as `prune_obs` does: to `sparsity`, or to an N:M pattern if `sparsity` is None."""

    declared = ObsOptions  # the class of `self.options`
    positional = ("sparsity",)  # the option that may be passed without a keyword

    def explains_model(self) -> bool:
        """Return whether these options could have produced the masks that the model already has.

        This is asked when a fit starts, if the model's file does not record its settings. False makes `apply` run
        again.
        """
        sparsity = self.options.sparsity
        if sparsity is None:
            return super().explains_model()  # which compares the N:M pattern
        return abs(masked_share(self.model) - sparsity) < 0.005  # to within half a point

    def apply(self) -> None:  # called once, before training
        # The base class only reorders the channels to suit an N:M pattern. An unstructured mask gains nothing by that.
        if self.options.sparsity is None:
            super().apply()
        solver_options = self.keywords("sparsity", "scope", "damping", "iterations", "positions", "refit_dense")
        self.prune_and_refit(self.context.inputs, **solver_options)  # calls `prune_obs`
