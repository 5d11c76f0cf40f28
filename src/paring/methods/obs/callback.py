"""Second-order pruning before training."""

from paring.callbacks.masks import PatternedPruning
from paring.layers.accounts import masked_share
from paring.methods.obs import ObsOptions


class SecondOrderPruning(PatternedPruning[ObsOptions]):
    """Prunes before training as `prune_obs` does: to `sparsity`, or to an N:M pattern if `sparsity` is None."""

    declared = ObsOptions
    positional = ("sparsity",)

    def explains_model(self) -> bool:
        """Return whether these options could have produced the masks that the model already has."""
        sparsity = self.options.sparsity
        return super().explains_model() if sparsity is None else abs(masked_share(self.model) - sparsity) < 0.005

    def apply(self) -> None:
        # The base class only reorders the channels to suit an N:M pattern. An unstructured mask gains nothing by that.
        if self.options.sparsity is None:
            super().apply()
        solver_options = self.keywords("sparsity", "scope", "damping", "iterations", "positions", "refit_dense")
        self.fit(self.context.inputs, **solver_options)
