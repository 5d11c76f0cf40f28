"""RigL, or "rigging the lottery" (Evci et al., 2020): training a sparse model whose masks move as it trains.

A connection is a weight that its layer's mask keeps. A mask has the outputs on its first axis, and
`transposed_if_needed` converts between that layout and the parameter's, which differs in a transposed conv.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from paring.callbacks.lengths import total_steps
from paring.callbacks.restarts import RestartingPruning
from paring.graph.weights import transposed_if_needed
from paring.layers.compressed import CompressedLayer
from paring.layers.masks import keepable_weights, set_mask
from paring.methods.rigl import RiglOptions


def _drop_and_grow(layer: CompressedLayer, share: float, allowed: Tensor, optimizer: Any) -> None:
    """Drop the smallest `share` of the layer's connections, and grow as many where the gradient is largest.

    Connections grow only where `allowed` is True. A new one starts with its weight and its optimizer state at zero.
    """
    gradient = layer.parameter.grad
    mask = layer.mask
    if gradient is None or mask is None:
        return
    count = int(share * mask.sum())
    old_mask = mask.clone()
    # Weights that are pruned already get an infinite magnitude, so that they are not among the smallest.
    magnitudes = layer.raw_weight.abs().masked_fill(~mask, math.inf).flatten()
    kept = mask.flatten().index_fill(0, magnitudes.topk(count, largest=False).indices, False)
    cannot_grow = kept | ~allowed.flatten()
    gradient_sizes = transposed_if_needed(layer, gradient).abs().nan_to_num(nan=0)  # in the mask's layout
    growth_scores = gradient_sizes.flatten().masked_fill(cannot_grow, -1)  # -1 ranks below every size
    set_mask(layer, kept.index_fill(0, growth_scores.topk(count).indices, True).reshape(mask.shape))
    # `set_mask` has changed `mask` in place. Only the connections that are in both masks keep their values.
    reset = transposed_if_needed(layer, ~(old_mask & mask))
    for tensor in (layer.parameter, gradient, *optimizer.state.get(layer.parameter, {}).values()):
        if isinstance(tensor, Tensor) and tensor.shape == reset.shape:
            tensor.masked_fill_(reset, 0)


class RigL(RestartingPruning[RiglOptions]):
    """Trains from the initial weights and a random mask, whose connections move during training.

    Each update drops a layer's smallest weights, and grows as many new ones where the gradient is largest. They start
    at zero. The share that moves falls along a cosine.
    """

    declared = RiglOptions  # the class of `self.options`
    moving: Sequence[CompressedLayer] = ()  # the layers whose masks the next optimizer step updates

    def apply(self) -> None:  # called once, before training
        super().apply()  # gives the layers their masks
        # These masks are "final" in that they have the full sparsity from the start. Their connections still move.
        self.set_final_masks(self.masks_at(self.options.sparsity, step=0), self.initial_weights())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.end_step = self.options.end * total_steps(trainer)  # from this step on, the masks no longer change

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step
        if self.options.drop and 0 < step < self.end_step and step % self.options.mini_batch_pruning_frequency == 0:
            # A `computed` weight comes from a parametrization, such as weight norm, and cannot be written to.
            self.moving = [layer for layer in self.layers().values() if not layer.computed]
            for layer in self.moving:
                layer.straight_through = True  # so that the pruned weights get a gradient in this step too

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        for layer in self.moving:
            # This must come first: once `straight_through` is off, it gives only the current mask.
            allowed = keepable_weights(layer)
            layer.straight_through = False
            share = self.options.drop * (1 + math.cos(math.pi * trainer.global_step / self.end_step)) / 2
            _drop_and_grow(layer, share, allowed, optimizer)
        self.moving = ()
