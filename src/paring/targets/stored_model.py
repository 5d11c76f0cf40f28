"""Making a copy of a compressed model whose weights and quantizers have the form in which a file stores them.

The target supplies those forms. A stored quantizer is a module with a `forward` that rounds, and a `restate` that marks
values as still being on its grid. A layer's stored weights are a module whose `forward` gives the weight and the bias
as floats, computed from its buffers.

Some tensors have "factors", one for each channel, which even out the channels' ranges. The copy carries such a tensor
divided by its factors.

A compressed layer's forward calls its methods `deployed`, for the pruned and rounded weight and bias, and
`quantized_input`, for the rounded input. This file replaces them, on each layer of the copy. It does so through
`vars(layer)` or `link`, since mypy refuses an assignment to a method.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.graph.calls import copy_of
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES, per_row
from paring.layers.compressed import CompressedLayer, Deployed, compressed_layers
from paring.layers.placement import placement_of
from paring.layers.plain import folded_copy
from paring.layers.quantizers.gates import along_channels
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import recipe_of

ActivationForm = Callable[[str, ActivationQuantizer], nn.Module]
"""Takes a quantizer's path in the model and the quantizer, and returns its stored form."""
WeightForm = Callable[[CompressedLayer, Deployed], nn.Module]
"""Takes a layer, and the weight and bias that it computes with, and returns their stored form."""


class Rescaled(nn.Module):
    """Replaces `quantizer` in a graph whose channels are divided by their factors.

    With `divides`, the module gets undivided values. With `restores`, it must give undivided values. `stored` is the
    quantizer's stored form, which works on divided values. It is None if calibration has left the quantizer in float,
    and the quantizer then works on undivided values.
    """

    before: Tensor | None
    """Multiplies each channel of the quantizer's input."""
    after: Tensor | None
    """Multiplies each channel of its output."""

    def __init__(
        self, quantizer: ActivationQuantizer, stored: nn.Module | None, *, divides: bool, restores: bool
    ) -> None:
        super().__init__()
        self.quantizer = stored or quantizer
        factors = quantizer.factors.clone()
        if stored is None:
            self.register_buffer("before", None if divides else factors)
            self.register_buffer("after", None if restores else factors.reciprocal())
        else:
            self.register_buffer("before", factors.reciprocal() if divides else None)
            self.register_buffer("after", factors if restores else None)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.quantizer(x if self.before is None else x * along_channels(self.before, x))
        return result if self.after is None else result * along_channels(self.after, x)

    def restate(self, x: Tensor) -> Tensor:
        """Quantize the output again, unless multiplying it by `after` has moved it off the grid."""
        return x if self.after is not None else self.quantizer.restate(x)  # type: ignore[operator]


def _divided(deployed: Deployed, factors: Tensor) -> Deployed:
    """Divide the layer's output channels by `factors`.

    `deployed` is the weight, the bias and their two scales. All four are divided, so the integers stay as they are.
    """
    return Deployed(*(None if part is None else part / per_row(factors, part) for part in deployed))  # type: ignore[arg-type]


def _third_of(stored: nn.Module, index: int) -> nn.Module:
    """Return the rows of an attention's input projection that give the query (0), the key (1) or the value (2)."""
    part = copy_of(stored)
    for name, tensor in stored.named_buffers():
        part.register_buffer(name, tensor.chunk(3)[index].clone() if tensor.dim() else tensor)
    return part


def _smoothed_input(layer: CompressedLayer, x: Tensor) -> Tensor:
    """Divide the input by the smoothing factors, by which the stored weight has been multiplied, and quantize it."""
    assert layer.input_quantizer is not None
    return layer.input_quantizer(x * layer.get_buffer("unsmoothing"))  # type: ignore[no-any-return]


def _project(layer: CompressedLayer, x: Tensor, rows: slice) -> Tensor:
    """Apply these `rows` of an attention's input projection: all of them, or the query's, key's or value's third.

    Each third is stored as a weight of its own, since no runtime fuses a product whose weight is sliced in the graph.
    """
    # `stored_copy` gives the layer these submodules.
    if rows.start is None:  # all the rows
        name = "stored"
    else:
        rows_per_third = rows.stop - rows.start
        name = f"thirds.{rows.start // rows_per_third}"
    stored = layer.get_submodule(name)()
    return layer.operate(layer.quantized_input(x), stored.weight, stored.bias)


def _store_activations(
    model: nn.Module, weights: dict[CompressedLayer, Deployed], form: ActivationForm
) -> dict[Any, nn.Module]:
    """Replace the model's active activation quantizers by their stored forms, and return a map from old to new.

    This also changes `weights`: where a tensor's channels have factors, the layers that write that tensor get their
    weights divided by the factors.
    """
    plan = placement_of(model)  # the record of where the activation quantizers are, by their paths in the model
    quantizers: dict[str, Any] = {path: model.get_submodule(path) for path in plan["quantizers"]}
    stored: dict[Any, nn.Module] = {}
    for path, quantizer in quantizers.items():
        if quantizer.active:
            stored[quantizer] = form(path, quantizer)
            model.set_submodule(path, stored[quantizer])

    layers = compressed_layers(model)
    # The quantizers of a group share one set of factors. The "dividing" ones get undivided values, and the "restoring"
    # ones must give undivided values.
    for group in plan.get("factor_groups", ()):
        first = quantizers[group["quantizers"][0]]
        if first.has_factors:
            for path in group["quantizers"]:
                quantizer = quantizers[path]
                rescaled = Rescaled(
                    quantizer,
                    stored.get(quantizer),
                    divides=path in group["dividing"],
                    restores=path in group["restoring"],
                )
                model.set_submodule(path, rescaled)
        for name in group["writers"]:
            weights[layers[name]] = _divided(weights[layers[name]], first.factors)
    return stored


@torch.no_grad()
def stored_copy(
    model: nn.Module, example: Inputs, activation_form: ActivationForm, weight_form: WeightForm
) -> nn.Module:
    """Return a copy of the model with its batch norms folded, and its quantizers and weights in these forms.

    `model` must be in float32 and on the CPU. Each layer of the copy has its stored weights as `layer.stored`.
    """
    model = folded_copy(model, example).to(memory_format=torch.contiguous_format)
    layers = compressed_layers(model)
    weights = {layer: layer.deployed() for layer in layers.values()}
    # These layers divide their own input by "smoothing" factors, one for each channel, before they round it.
    smoothed = [layers[name] for name in recipe_of(model).get("quant", {}).get("smoothed", ())]
    stored_quantizers = _store_activations(model, weights, activation_form)

    # A tied embedding table reuses the stored weights of the layer that it is tied to, so tied layers are sorted last.
    for layer in sorted(weights, key=lambda layer: layer.tied_to is not None):
        # `link` sets an attribute to a module without making that module a child of the layer.
        if isinstance(layer, TABLES) and layer.tied_to is not None:
            shared = layer.tied_to.get_submodule("stored")
            layer.link("stored", shared)
            layer.link("deployed", shared)
            continue
        input_quantizer = stored_quantizers.get(layer.input_quantizer)
        layer.link("input_quantizer", input_quantizer)
        # The weight is multiplied by the factors by which the layer's input is divided.
        deployed = weights[layer]
        layer.stored = weight_form(layer, deployed._replace(weight=layer.smoothed(deployed.weight)))
        layer.link("deployed", layer.stored)
        is_quantized = deployed.weight_scale is not None
        if is_quantized and layer in smoothed:
            layer.register_buffer("unsmoothing", layer.input_smoothing().reciprocal())
            vars(layer)["quantized_input"] = partial(_smoothed_input, layer)
        layer.smoothing = None  # its input comes divided, by the lines above or by the layers before it
        if isinstance(layer, nn.MultiheadAttention) and input_quantizer is not None:
            layer.thirds = nn.ModuleList(_third_of(layer.stored, index) for index in range(3))
            vars(layer)["project"] = partial(_project, layer)
    return model.eval()
