"""What the methods share that train a sparse network from its start."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from paring.callbacks.base import CompressionCallback
from paring.callbacks.options import Restarting
from paring.callbacks.order import Stage
from paring.errors import ParingError
from paring.layers.compressed import masked_layers
from paring.layers.masks import Layers, kept_by, set_mask
from paring.layers.pruners import magnitude_masks, prunable_layers
from paring.layers.scores import scores_of
from paring.system.seeding import kept_generators, seed_everything

Declared = TypeVar("Declared", bound=Restarting)


class RestartingPruning(CompressionCallback[Declared]):
    """In a Trainer of your own, the model that `fit` gets counts as untrained."""

    stage, positional = Stage.PRUNE, ("sparsity",)

    def layers(self) -> Layers:
        return prunable_layers(
            self.model, example_input=self.context.example, **self.keywords("exclude", "layer_types")
        )

    def initial_weights(self) -> dict[str, Tensor]:
        if (read := self.context.initial_weights) is None and self.options.initial is not None:
            raise ParingError("`initial` is for the command line; in your own Trainer, load those weights before fit")
        with kept_generators():
            return {
                name: x.clone() for name, x in (self.model.state_dict() if read is None else read(self.model)).items()
            }

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Masks and quantizers stay as they are."""
        for name, tensor in self.model.state_dict().items():
            if (
                name in weights
                and not name.endswith("mask")
                and "quantizer" not in name
                and ".activations." not in name
            ):
                tensor.copy_(weights[name])
        self.set_masks({name: kept_by(layer) for name, layer in masked_layers(self.model).items()})

    def masks_at(self, sparsity: float, step: int) -> dict[str, Tensor]:
        scores = scores_of(self.model, layers := self.layers(), self.options.score, self.context.evidence, step)
        return magnitude_masks(layers, sparsity, scope=self.options.scope, scores=scores)

    def set_masks(self, masks: dict[str, Tensor]) -> None:
        layers = masked_layers(self.model)
        for name, mask in masks.items():
            set_mask(layers[name], mask)

    def controlled(self, masks: dict[str, Tensor], weights: Mapping[str, Tensor]) -> None:
        """Set the last masks, and the weights to train them from, or what `control` puts in their place."""
        with kept_generators():
            seed_everything("control", self.context.seed)
            if self.options.control == "shuffled":
                masks = {name: _shuffled(mask, self.model.get_submodule(name)) for name, mask in masks.items()}
            self.set_masks(masks)
            self.load(weights)
            if self.options.control == "reinitialized":
                self.load(self.context.new_weights(self.model) if self.context.new_weights else _redrawn(self.model))


def _shuffled(mask: Tensor, layer: nn.Module) -> Tensor:
    """Zeros that the layer had before this method stay where they are."""
    free, shuffled = getattr(layer, "earlier_mask", torch.ones_like(mask)), mask.clone()
    shuffled[free] = mask[free][torch.randperm(int(free.sum()))]
    return shuffled


def _redrawn(model: nn.Module) -> dict[str, Tensor]:
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    return {}
