"""Rigging the lottery (Evci et al., 2020)."""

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
from paring.layers.masks import kept_by, set_mask
from paring.methods.rigl import RiglOptions


def _drop_and_grow(layer: CompressedLayer, share: float, allowed: Tensor, optimizer: Any) -> None:
    """Drop the smallest `share` of the layer's connections, and grow as many where the gradient is largest.

    Connections grow only where `allowed` is True. A new one starts with its weight and its optimizer state at zero.
    """
    gradient, mask = layer.parameter.grad, layer.mask
    if gradient is None or mask is None:
        return
    count = int(share * mask.sum())
    before = mask.clone()
    magnitudes = layer.raw_weight.abs().masked_fill(~mask, math.inf).flatten()
    kept = mask.flatten().index_fill(0, magnitudes.topk(count, largest=False).indices, False)
    cannot_grow = kept | ~allowed.flatten()
    growth_scores = transposed_if_needed(layer, gradient).abs().nan_to_num(0).flatten().masked_fill(cannot_grow, -1)
    set_mask(layer, kept.index_fill(0, growth_scores.topk(count).indices, True).reshape(mask.shape))
    reset = transposed_if_needed(layer, ~(before & mask))  # `set_mask` has changed `mask` in place
    for tensor in (layer.parameter, gradient, *optimizer.state.get(layer.parameter, {}).values()):
        if isinstance(tensor, Tensor) and tensor.shape == reset.shape:
            tensor.masked_fill_(reset, 0)


class RigL(RestartingPruning[RiglOptions]):
    """Trains from the initial weights and a random mask, whose connections move during training.

    Each update drops a layer's smallest weights, and grows as many new ones where the gradient is largest. They start
    at zero. The share that moves falls along a cosine.
    """

    declared = RiglOptions
    moving: Sequence[CompressedLayer] = ()  # the layers whose masks the next optimizer step updates

    def apply(self) -> None:
        super().apply()
        self.set_final_masks(self.masks_at(self.options.sparsity, step=0), self.initial_weights())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.last = self.options.end * total_steps(trainer)  # the step from which the masks stay

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step
        if self.options.drop and 0 < step < self.last and step % self.options.mini_batch_pruning_frequency == 0:
            self.moving = [layer for layer in self.layers().values() if not layer.computed]
            for layer in self.moving:
                layer.straight_through = True  # so that this step's gradient is dense

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        for layer in self.moving:
            # This must be read first. Once `straight_through` is off, `kept_by` gives the layer's current mask.
            allowed = kept_by(layer)
            layer.straight_through = False
            share = self.options.drop * (1 + math.cos(math.pi * trainer.global_step / self.last)) / 2
            _drop_and_grow(layer, share, allowed, optimizer)
        self.moving = ()
