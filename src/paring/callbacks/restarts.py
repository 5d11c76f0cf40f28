"""The base class of the pruning methods that train a sparse network from its initial weights.

Lottery-ticket pruning is one: it finds masks with the trained weights, loads the initial ones again, and retrains.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

from paring.callbacks.base import CompressionCallback
from paring.callbacks.options import Restarting
from paring.callbacks.order import Stage
from paring.errors import ParingError
from paring.graph.trees import NamedTensors
from paring.layers.compressed import layer_at, masked_layers
from paring.layers.grids import quantizers_of
from paring.layers.masks import Layers, keepable_weights, open_masks, set_mask
from paring.layers.pruners import magnitude_masks, prunable_layers
from paring.layers.scores import scores_of
from paring.system.seeding import kept_generators, seed_everything

Declared = TypeVar("Declared", bound=Restarting)  # the class of a subclass's options


class RestartingPruning(CompressionCallback[Declared]):
    """Prunes, and trains from the initial weights.

    In a Trainer of your own, the weights that the model has when `fit` begins count as the initial ones.
    """

    stage = Stage.PRUNE
    positional = ("sparsity",)  # the options that the constructor also takes by position

    def layers(self) -> Layers:
        """Return the layers to prune, by name, as the options `exclude` and `layer_types` select them."""
        return prunable_layers(
            self.model, example_input=self.context.example, **self.keywords("exclude", "layer_types")
        )

    def apply(self) -> None:  # called once, before training
        """Give the layers masks. Weights that this method prunes can come back, but those pruned before it cannot."""
        open_masks(self.model, self.layers(), regrow=True)

    def sparsity_after(self, done: int, count: int) -> float:
        """Return the sparsity after `done` of `count` prunings, each of which keeps the same share of what is left."""
        return float(1 - (1 - self.options.sparsity) ** (done / count))

    def initial_weights(self) -> NamedTensors:
        """Return a copy of the weights from which the model was trained.

        On the command line, the context has a function that gives them. In a Trainer of your own, it has None.
        """
        read_initial = self.context.initial_weights
        if read_initial is None and self.options.initial is not None:
            raise ParingError("`initial` is for the command line; in your own Trainer, load those weights before fit")
        with kept_generators():  # restores the random state afterwards, since `read_initial` may draw the weights anew
            weights = self.model.state_dict() if read_initial is None else read_initial(self.model)
        return deepcopy(dict(weights))

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Copy `weights` into the model, and zero the pruned ones. Masks and quantizers stay as they are."""
        compression_tensors = _compression_tensors(self.model)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in weights and tensor not in compression_tensors:
                tensor.copy_(weights[name])
        self._zero_pruned_weights()

    @torch.no_grad()
    def _zero_pruned_weights(self) -> None:
        for layer in masked_layers(self.model).values():
            set_mask(layer, keepable_weights(layer))  # setting the same mask again zeroes the weights that it prunes

    def masks_at(self, sparsity: float, step: int) -> NamedTensors:
        """Return the masks that reach `sparsity`, by pruning the weights that now have the lowest scores.

        The option `score` chooses the scoring rule, and `step` seeds its random draws. A mask is true where a weight is
        kept.
        """
        layers = self.layers()
        # `evidence` is the data that a rule may need. `scores` is None if the weights' magnitudes are the scores.
        scores = scores_of(self.model, layers, self.options.score, self.context.evidence, step)
        return magnitude_masks(layers, sparsity, scope=self.options.scope, scores=scores)

    def set_masks(self, masks: NamedTensors) -> None:
        for name, mask in masks.items():
            set_mask(layer_at(self.model, name), mask)

    def set_final_masks(self, masks: NamedTensors, weights: NamedTensors) -> None:
        """Set the final masks, and load the `weights` from which they are trained.

        For a control experiment, the option `control` shuffles the masks or draws new weights instead.
        """
        with kept_generators():
            seed_everything("control", self.context.seed)
            if self.options.control == "shuffled":
                masks = {name: _shuffled_mask(mask, self.model.get_submodule(name)) for name, mask in masks.items()}
            self.set_masks(masks)
            self.load(weights)
            if self.options.control == "reinitialized":
                self._reinitialize()

    def _reinitialize(self) -> None:
        """Draw new, untrained weights, and keep the masks."""
        if self.context.new_weights is None:
            _reset_parameters(self.model)
            self._zero_pruned_weights()
        else:
            self.load(self.context.new_weights(self.model))


def _compression_tensors(model: nn.Module) -> set[Tensor]:
    """Return the masks and the quantizers' tensors. Their names alone would not tell them from the model's tensors."""
    compression_tensors: set[Tensor] = set()
    for quantizer in quantizers_of(model):
        compression_tensors.update(quantizer.parameters(), quantizer.buffers())
    for layer in masked_layers(model).values():
        compression_tensors.update(tensor for name, tensor in layer.named_buffers() if name in ("mask", "earlier_mask"))
    return compression_tensors


def _shuffled_mask(mask: Tensor, layer: nn.Module) -> Tensor:
    """Return `mask` with its zeros moved at random. Zeros that the layer had before this method ran stay in place."""
    movable = getattr(layer, "earlier_mask", torch.ones_like(mask))  # the positions among which the zeros may move
    shuffled = mask.clone()
    shuffled[movable] = mask[movable][torch.randperm(int(movable.sum()))]
    return shuffled


def _reset_parameters(model: nn.Module) -> None:
    """Draw new weights in place, in each module that has `reset_parameters`."""
    for module in model.modules():
        if reset := getattr(module, "reset_parameters", None):
            reset()
