"""The sparse-refined straight-through estimator (Zhou et al., 2021)."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from paring.callbacks.masks import PatternedPruning
from paring.layers.compressed import masked_layers
from paring.layers.pruners import decay_pruned_weights
from paring.methods.srste import SrsteOptions


class SRSTE(PatternedPruning[SrsteOptions]):
    """Chooses the N:M masks again at every step. The pruned weights keep training too, so they can come back."""

    declared = SrsteOptions  # the class of `self.options`

    def apply(self) -> None:  # called once, before training
        super().apply()  # reorders the channels to suit the pattern, if the option `permute` asks for that
        # `open_masks` gives the layers masks, and returns the layers. With `straight_through`, gradients ignore a mask.
        self.set_masks(self.open_masks(straight_through=True), self.options.score)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:  # the first batch of an optimizer step
            moving = {name: layer for name, layer in masked_layers(self.model).items() if layer.straight_through}
            self.set_masks(moving, self.options.score, trainer.global_step)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        decay_pruned_weights(self.model, self.options.decay)  # adds decay x weight to each pruned weight's gradient
