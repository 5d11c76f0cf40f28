"""Second-order pruning before training."""

from paring.callbacks.masks import PatternedPruning
from paring.layers.accounts import masked_share
from paring.methods.obs import ObsOptions


class SecondOrderPruning(PatternedPruning[ObsOptions]):
    """Calls `prune_obs` before training: to `sparsity`, or to n:m if that is None."""

    declared = ObsOptions
    positional = ("sparsity",)

    def explains_model(self) -> bool:
        sparsity = self.options.sparsity
        return super().explains_model() if sparsity is None else abs(masked_share(self.model) - sparsity) < 0.005

    def apply(self) -> None:
        if self.options.sparsity is None:  # the order of channels means nothing to an unstructured mask
            super().apply()
        solver = self.keywords("sparsity", "scope", "damping", "iterations", "positions", "refit_dense")
        self.fit(self.context.inputs, **solver)
