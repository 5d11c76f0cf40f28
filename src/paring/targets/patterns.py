"""Checking that the weights in an exported file have the zeros that pruning gave them."""

import torch
from torch import Tensor, nn

from paring.formats.nm import check_sparsity
from paring.graph.weights import turned
from paring.layers.compressed import CompressedLayer, CompressedMatrix, compressed_layers, masked_layers
from paring.layers.recipe import recipe_of


@torch.no_grad()
def _find(stored: dict[str, Tensor], name: str, layer: CompressedLayer) -> Tensor | None:
    """By name, or else by content: the exporter renames a weight that it transposes, or that equals another."""
    named = stored.get(f"{name}.weight".lstrip("."))
    if named is not None and not getattr(layer, "transposed", False):
        return named
    if (product := stored.get(f"{name}.weight.T".lstrip("."))) is not None:
        return product.T
    expected = (layer.deployed().weight != 0).cpu()
    layouts = [expected, turned(layer, expected), expected.mT]
    if any(found.equal(layout) for found in stored.values() for layout in layouts):
        return expected
    # ONNX orders a recurrent layer's gates otherwise, and joins its two directions. An attention's weight may be split.
    if isinstance(layer, CompressedMatrix | nn.MultiheadAttention):
        rows = {
            row.numpy().tobytes()
            for found in stored.values()
            if found.shape[-1] == expected.shape[-1] and found.shape[-2] in (len(expected), len(expected) // 3)
            for row in found.flatten(0, -2)
        }
        return expected if all(row.numpy().tobytes() in rows for row in expected) else None
    return None


def broken_patterns(model: nn.Module, stored: dict[str, Tensor]) -> list[str]:
    """The pruned layers for which the file holds no weight with the mask's zeros and the promised pattern."""
    broken = []
    for name, layer in masked_layers(model).items():
        assert layer.mask is not None
        nonzero, pattern = _find(stored, name, layer), recipe_of(model)["masks"][name]["pattern"]
        if nonzero is None or nonzero[~layer.mask.cpu()].any() or (pattern and not check_sparsity(nonzero, **pattern)):
            broken.append(name)
    return broken


def stored_sparsity(model: nn.Module, stored: dict[str, Tensor]) -> float:
    """The share of zeros in the file, among the weights that pruning targets; among all if there is no mask."""
    layers = masked_layers(model) or {n: m for n, m in compressed_layers(model).items() if m.twin is None}
    found = [_find(stored, name, layer) for name, layer in layers.items()]
    zeros = sum(int((~nonzero).sum()) for nonzero in found if nonzero is not None)
    return zeros / max(sum(layer.raw_weight.numel() for layer in layers.values()), 1)
