"""Viewing every layer's weight in one common layout: [outputs, inputs of one group, *kernel]."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

WEIGHTED = (_ConvNd, nn.Linear)
TABLES = (nn.Embedding, nn.EmbeddingBag)
"""The layers whose weight is a table, in which each input looks up a row."""


class TurnedLinear(nn.Linear):
    """A linear layer whose weight is stored transposed, as [inputs, outputs]. It replaces transformers' `Conv1D`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.T, self.bias)


def as_linear_layers(model: nn.Module) -> None:
    """Turn each `Conv1D` of transformers into a `TurnedLinear`, in place."""
    module: Any  # typed as Any, since its class is changed below
    for module in model.modules():
        if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
            module.__class__ = TurnedLinear
            module.in_features, module.out_features = module.weight.shape


def groups_of(layer: nn.Module) -> int:
    """Return a conv's number of groups, or 1 for any other layer."""
    return int(getattr(layer, "groups", 1))


def transposed_if_needed(layer: nn.Module, weight: Tensor) -> Tensor:
    """Convert a weight between the layout of the layer's parameter and [outputs, inputs of one group, *kernel].

    The same call converts in either direction. Only a transposed conv and a `TurnedLinear` need it, since they store
    the inputs on the first axis. Any other layer's weight is returned as it is.
    """
    if isinstance(layer, TurnedLinear):
        return weight.T
    if not isinstance(layer, _ConvTransposeNd):
        return weight
    if layer.groups == 1:
        return weight.transpose(0, 1)
    # Swap the inputs and the outputs within each group: [G * I, O, ...] -> [G, I, O, ...] -> [G * O, I, ...].
    return weight.reshape(layer.groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)


def channel_axis(layer: nn.Module) -> int:
    """Return the channel axis of the layer's input and output. It counts from the end if a batch axis is optional."""
    if isinstance(layer, _ConvNd):
        return -1 - len(layer.kernel_size)
    return -1 if isinstance(layer, nn.Linear | nn.LayerNorm | nn.MultiheadAttention) else 1


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per output channel, or a single value, to broadcast over the weight `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def per_channel(values: Tensor, layer: nn.Module) -> Tensor:
    """Shape one value per channel to broadcast over the input or the output of a conv or a linear layer."""
    # Add an axis of size 1 for each axis that follows the channels: two for a `Conv2d`, and none for a linear layer.
    return values.reshape(-1, *[1] * (-1 - channel_axis(layer)))
