"""Checking that the weights in an exported file have the zeros that pruning gave them.

Throughout, `stored` has a boolean tensor for each weight in the file, which is true where the weight is not zero.
`unused` names the model's layers that the file does not run, since they belong to another of the model's graphs.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from paring.formats.nm import check_sparsity
from paring.graph.trees import NamedTensors
from paring.graph.weights import transposed_if_needed
from paring.layers.compressed import CompressedLayer, CompressedMatrix, compressed_layers, masked_layers
from paring.layers.recipe import child_path, recipe_of


def _holds_every_row(stored: NamedTensors, expected: Tensor) -> bool:
    """Return whether each row of `expected` occurs in some stored matrix.

    Only those matrices are searched that have the shape of `expected`, or a third of its rows. An attention's weight
    has that shape once it is split into those of the queries, the keys and the values.
    """
    height = len(expected)
    width = expected.shape[-1]
    # Each row is held as its bytes, so that a set can look it up.
    rows = {
        row.numpy().tobytes()
        for matrix in stored.values()
        if matrix.shape[-2:] in ((height, width), (height // 3, width))
        for row in matrix.flatten(0, -2)
    }
    return all(row.numpy().tobytes() in rows for row in expected)


@torch.no_grad()
def _stored_nonzeros(stored: NamedTensors, name: str, layer: CompressedLayer) -> Tensor | None:
    """Return where the layer's weight in the file is not zero, or None if the file lacks that weight.

    The weight is looked for by name, and then by content, because the exporter renames a weight that it transposes or
    that equals another weight.
    """
    key = child_path(name, "weight")
    # Paring and the file order the axes of a transposed layer's weight differently, so its name alone is not enough.
    if key in stored and not getattr(layer, "transposed", False):
        return stored[key]
    if f"{key}.T" in stored:  # the name that Paring gives a weight which it has stored transposed
        return stored[f"{key}.T"].T
    expected = (layer.deployed().weight != 0).cpu()  # the deployed weight is the one after pruning and rounding
    layouts = [expected, transposed_if_needed(layer, expected), expected.mT]
    if any(nonzero.equal(layout) for nonzero in stored.values() for layout in layouts):
        return expected
    # ONNX reorders a recurrent layer's gates and joins its two directions, and an attention's weight may be split in
    # three. So these weights are matched row by row.
    if isinstance(layer, CompressedMatrix | nn.MultiheadAttention) and _holds_every_row(stored, expected):
        return expected
    return None


def broken_patterns(model: nn.Module, stored: NamedTensors, unused: Collection[str] = ()) -> list[str]:
    """Return the pruned layers for which the file holds no weight with the mask's zeros and the promised pattern."""
    broken = []
    for name, layer in masked_layers(model).items():
        if name in unused:
            continue
        assert layer.mask is not None
        nonzero = _stored_nonzeros(stored, name, layer)
        pattern = recipe_of(model)["masks"][name]["pattern"]  # such as {"n": 2, "m": 4}, or None if unstructured
        # The mask is true for the weights that are kept, so every other weight must be zero in the file.
        if nonzero is None or nonzero[~layer.mask.cpu()].any() or (pattern and not check_sparsity(nonzero, **pattern)):
            broken.append(name)
    return broken


def stored_sparsity(model: nn.Module, stored: NamedTensors, unused: Collection[str] = ()) -> float:
    """Return the share of zeros among the file's pruned weights, or among all its weights if no layer has a mask."""
    # A layer that is `tied_to` another shares that one's weight, which must be counted only once.
    layers = masked_layers(model) or {
        name: layer for name, layer in compressed_layers(model).items() if layer.tied_to is None
    }
    layers = {name: layer for name, layer in layers.items() if name not in unused}
    nonzeros = [_stored_nonzeros(stored, name, layer) for name, layer in layers.items()]
    zeros = sum(int((~nonzero).sum()) for nonzero in nonzeros if nonzero is not None)
    return zeros / max(sum(layer.raw_weight.numel() for layer in layers.values()), 1)
