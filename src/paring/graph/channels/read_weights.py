"""Turning `F.linear(x, layer.weight)` into a call of `layer`, so that the layer's hooks see it.

The attention of Swin and of BEiT uses its layers' weights in that way.
"""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.modes import NestingMode, TorchFunction
from paring.graph.patching import Patch


class _Redirecting(NestingMode):
    """Calls one of `layers` wherever `F.linear` is given its weight outside the layer itself."""

    def __init__(self, layers: Collection[nn.Module]) -> None:
        self.layer_by_weight_id = {id(layer._parameters.get("weight")): layer for layer in layers}

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layer = self.layer_by_weight_id.get(id(weight))
        if self.depth or layer is None:  # `depth` is above 0 while one of the layers is itself running
            return F.linear(input, weight, bias)
        output: Tensor = layer(input)
        own_bias = layer._parameters["bias"]
        if bias is own_bias:
            return output
        # The layer has added its own bias, but the caller asked for another one.
        return output + (0 if bias is None else bias) - (0 if own_bias is None else own_bias)

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))


def exposed_linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the `exposed` linear layers, whose weight other code reads, except for those in torch's own attention.

    Paring sets the attribute `exposed` when it prepares a layer for compression.
    """
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and getattr(layer, "exposed", False)
        and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention)
    }


def reads_as_calls(model: nn.Module) -> Patch:
    """Return a context in which `F.linear` with the weight of one of `exposed_linear_layers` calls that layer.

    Hooks then see the layer's inputs and outputs. A layer whose weight is masked or rounded is not called, since
    `F.linear` then gets a new tensor and not the layer's parameter.
    """
    layers = exposed_linear_layers(model).values()
    # `around` enters the mode, and keeps count of which of the layers are running.
    return _Redirecting(layers).around(layers) if layers else nullcontext()
