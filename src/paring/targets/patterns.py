"""Checking that the weights in an exported file have the zeros that pruning gave them."""

import torch
from torch import Tensor, nn

from paring.formats.nm import check_sparsity
from paring.graph.trees import NamedTensors
from paring.graph.weights import transposed_if_needed
from paring.layers.compressed import CompressedLayer, CompressedMatrix, compressed_layers, masked_layers
from paring.layers.recipe import child_path, recipe_of


def _holds_every_row(stored: NamedTensors, expected: Tensor) -> bool:
    """Return whether each row of `expected` is in some stored matrix of its size, or of a third of its rows."""
    height = len(expected)
    width = expected.shape[-1]
    rows = {
        row.numpy().tobytes()
        for found in stored.values()
        if found.shape[-2:] in ((height, width), (height // 3, width))
        for row in found.flatten(0, -2)
    }
    return all(row.numpy().tobytes() in rows for row in expected)


@torch.no_grad()
def _stored_nonzeros(stored: NamedTensors, name: str, layer: CompressedLayer) -> Tensor | None:
    """Return where the layer's weight in the file is not zero, or None if the file lacks it.

    It is found by name, or else by content: the exporter renames a weight that it transposes, or that equals another.
    """
    key = child_path(name, "weight")
    if key in stored and not getattr(layer, "transposed", False):
        return stored[key]
    if f"{key}.T" in stored:
        return stored[f"{key}.T"].T
    expected = (layer.deployed().weight != 0).cpu()
    layouts = [expected, transposed_if_needed(layer, expected), expected.mT]
    if any(found.equal(layout) for found in stored.values() for layout in layouts):
        return expected
    # ONNX orders a recurrent layer's gates otherwise, and joins its two directions. An attention's weight may be split.
    if isinstance(layer, CompressedMatrix | nn.MultiheadAttention) and _holds_every_row(stored, expected):
        return expected
    return None


def broken_patterns(model: nn.Module, stored: NamedTensors) -> list[str]:
    """Return the pruned layers for which the file holds no weight with the mask's zeros and the promised pattern."""
    broken = []
    for name, layer in masked_layers(model).items():
        assert layer.mask is not None
        nonzero = _stored_nonzeros(stored, name, layer)
        pattern = recipe_of(model)["masks"][name]["pattern"]
        if nonzero is None or nonzero[~layer.mask.cpu()].any() or (pattern and not check_sparsity(nonzero, **pattern)):
            broken.append(name)
    return broken


def stored_sparsity(model: nn.Module, stored: NamedTensors) -> float:
    """Return the share of zeros in the file, among the weights that pruning targets; among all if there is no mask."""
    layers = masked_layers(model)
    if not layers:
        layers = {name: layer for name, layer in compressed_layers(model).items() if layer.tied_to is None}
    found = [_stored_nonzeros(stored, name, layer) for name, layer in layers.items()]
    zeros = sum(int((~nonzero).sum()) for nonzero in found if nonzero is not None)
    return zeros / max(sum(layer.raw_weight.numel() for layer in layers.values()), 1)
