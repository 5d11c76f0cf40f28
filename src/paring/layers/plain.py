"""Turning a compressed model back into torch's own layers."""

import torch
from torch import Tensor, nn

from paring.errors import NoPlainWeightsError
from paring.graph.calls import copy_of, probe, same_output
from paring.graph.inputs import Inputs
from paring.graph.weights import turned
from paring.layers.compressed import CompressedLayer, compressed_layers, per_row
from paring.layers.computed import computed_weight, state_giving
from paring.layers.folds import find_pairs, install_folds
from paring.layers.grids import in_float
from paring.layers.norm import norm_scale
from paring.layers.recipe import recipe_of

_SLOTS = ("weight_quantizer.", "activations.", "smoothing")


def _behind(name: str, layer: CompressedLayer, weight: Tensor) -> dict[str, Tensor]:
    """The state from which torch computes `weight`."""
    state, trial = state_giving(layer, weight), copy_of(layer)
    trial.load_state_dict(state, strict=False)
    if not same_output(weight, computed_weight(trial)):
        raise NoPlainWeightsError(
            f"the parametrization of {name} cannot give its compressed weight, so it has no plain weights"
        )
    return state


@torch.no_grad()
def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """A state dict for the uncompressed class, with masks and weight rounding baked into the weights."""
    state = {name: t for name, t in model.state_dict().items() if not name.endswith(".frozen_flag")}
    for path, module in model.named_modules(remove_duplicate=False):
        for layer in (layer for name, layer in compressed_layers(module).items() if not name):
            prefix, weight = f"{path}.".lstrip("."), layer.masked_weight()
            deployed = layer.deployed()
            if deployed.weight_scale is not None:
                gain = torch.ones(()) if layer.norm is None else per_row(norm_scale(layer.norm), weight)
                weight = torch.where(gain != 0, deployed.weight / gain, weight)
            slots = tuple(prefix + slot for slot in _SLOTS)
            state = {name: t for name, t in state.items() if not name.startswith(slots) and name != prefix + "mask"}
            weight = turned(layer, weight).to(layer.parameter.dtype) + 0.0  # -0.0 would zip worse
            if layer.computed:
                state |= {prefix + name: tensor for name, tensor in _behind(path, layer, weight).items()}
            else:
                owner = path if layer.holder is layer else path.rpartition(".")[0]
                state[f"{owner}.{layer.weight_name}".lstrip(".")] = weight
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}


def folded_copy(model: nn.Module, example: Inputs) -> nn.Module:
    """An evaluation copy in which every batch norm that can fold without changing a grid is folded.

    If that changes the output, because a parent that cannot be traced looks between a pair, none is.
    """
    twin = copy_of(model).eval()
    layers = compressed_layers(twin)
    done = recipe_of(twin)["fold"]["pairs"] if "fold" in recipe_of(twin) else {}
    grids = {name: layer.weight_quantizer for name, layer in layers.items() if name not in done}
    free = {
        name for name, grid in grids.items() if grid is None or grid.channels
    }  # a norm only scales each channel's scale
    pairs = {conv: norm for conv, norm in find_pairs(twin, example).items() if conv in free}
    with in_float(twin):
        expected = probe(twin, example)
        install_folds(twin, {"exact": False, "pairs": pairs})
        return twin if same_output(expected, probe(twin, example)) else copy_of(model).eval()
