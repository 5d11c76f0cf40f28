"""Making a compressed model simpler to use: a state dict for torch's own layers, or a copy with its norms folded.

A batch norm is folded if the layer before it applies its scale and shift. The model's recipe records such changes.
"""

import torch
from torch import Tensor, nn

from paring.errors import NoPlainWeightsError
from paring.graph.calls import copy_of, probe, same_output
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors
from paring.graph.weights import per_row, transposed_if_needed
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.computed import computed_weight, state_giving
from paring.layers.folds import find_pairs, install_folds
from paring.layers.grids import in_float
from paring.layers.norm import norm_scale
from paring.layers.recipe import child_path, recipe_of

# What compression adds to a layer's state, and the uncompressed class therefore has no place for.
_ADDED_STATE = ("mask", "earlier_mask", "smoothing", "weight_quantizer", "activations")


def _originals_giving(name: str, layer: CompressedLayer, weight: Tensor) -> NamedTensors:
    """Return the parameters from which the layer's parametrization, such as a weight norm, would compute `weight`.

    They are checked on a copy of the layer.
    """
    state = state_giving(layer, weight)
    trial = copy_of(layer)
    trial.load_state_dict(state, strict=False)
    if not same_output(weight, computed_weight(trial)):
        raise NoPlainWeightsError(
            f"the parametrization of {name} cannot give its compressed weight, so it has no plain weights"
        )
    return state


def _plain_weight(layer: CompressedLayer) -> Tensor:
    """Return the masked and rounded weight, with no norm folded in, in the parameter's layout and precision."""
    weight = layer.masked_weight()
    deployed = layer.deployed()  # what the layer computes with in evaluation, with any batch norm folded in
    if deployed.weight_scale is not None:  # it is quantized, so take the rounded weight and divide the norm out again
        gain = torch.ones(()) if layer.norm is None else per_row(norm_scale(layer.norm), weight)
        # A row whose norm has a scale of zero cannot be divided, and keeps its unrounded values.
        weight = torch.where(gain != 0, deployed.weight / gain, weight)
    # So far the outputs are on the first axis. A parameter such as a transposed conv's has the inputs there.
    return transposed_if_needed(layer, weight).to(layer.parameter.dtype) + 0.0  # turns -0.0 into 0.0, which zips better


@torch.no_grad()
def plain_state(model: nn.Module) -> NamedTensors:
    """Return a state dict for the uncompressed class, with masks and weight rounding baked into the weights."""
    # `frozen_flag` is a buffer that Paring adds to each folded batch norm.
    state = {name: t for name, t in model.state_dict().items() if not name.endswith(".frozen_flag")}
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, CompressedLayer):
            continue
        # With a final dot, one prefix matches both a tensor of that name and the tensors of a module of that name.
        prefixes = tuple(child_path(path, f"{added}.") for added in _ADDED_STATE)
        state = {name: t for name, t in state.items() if not f"{name}.".startswith(prefixes)}
        weight = _plain_weight(layer)
        if layer.computed:  # the weight comes from a parametrization
            state |= {child_path(path, name): t for name, t in _originals_giving(path, layer, weight).items()}
        else:
            # The `holder` is the module that has the weight as a parameter: the layer itself, or else its parent.
            owner = path if layer.holder is layer else path.rpartition(".")[0]
            state[child_path(owner, layer.weight_name)] = weight
    return {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}


def folded_copy(model: nn.Module, example: Inputs) -> nn.Module:
    """Return a copy in evaluation mode, with every batch norm folded that can fold without changing a grid.

    A module that cannot be traced may read the tensor between a layer and its norm, and folding then changes the
    model's output. In that case the copy is returned with only the folds that the model has already.
    """
    copy = copy_of(model).eval()
    already_folded = recipe_of(copy).get("fold", {}).get("pairs", {})
    # A grid is the set of values that a quantized weight can take. If it has a scale for each channel, folding does not
    # move the weights off it, since a norm only multiplies those scales.
    foldable = {
        name
        for name, layer in compressed_layers(copy).items()
        if name not in already_folded and (layer.weight_quantizer is None or layer.weight_quantizer.channels)
    }
    pairs = {conv: norm for conv, norm in find_pairs(copy, example).items() if conv in foldable}
    with in_float(copy):  # the outputs are compared with the quantizers switched off
        expected = probe(copy, example)  # all the outputs in evaluation mode, as one vector
        install_folds(copy, {"exact": False, "pairs": pairs})
        return copy if same_output(expected, probe(copy, example)) else copy_of(model).eval()
