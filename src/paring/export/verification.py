"""Checking an exported file against the model that it came from."""

from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from paring.layers.compressed import CompressedLayer, compressed_layers, masked_layers
from paring.layers.recipe import recipe_of
from paring.sparsity.nm import check_sparsity


def _stored_nonzeros(path: Path) -> dict[str, Tensor]:
    """Where each matrix or kernel in the file differs from its zero point."""
    graph = onnx.load(path).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = {
        node.input[0]: arrays[node.input[2]].flat[0]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and len(node.input) > 2 and node.input[2] in arrays
    }
    return {name: torch.tensor(a != zero_points.get(name, 0)) for name, a in arrays.items() if a.ndim > 1}


@torch.no_grad()
def _find(stored: dict[str, Tensor], name: str, layer: CompressedLayer) -> Tensor | None:
    """By name, or else by content: the exporter renames a weight that it transposes, or that equals another."""
    named = stored.get(f"{name}.weight".lstrip("."))
    if named is not None:
        return named
    expected = (layer.deployed().weight != 0).cpu()
    return next((view for found in stored.values() for view in (found, found.mT) if view.equal(expected)), None)


def broken_patterns(model: nn.Module, path: Path) -> list[str]:
    """The pruned layers for which the file holds no weight with the mask's zeros and the promised pattern."""
    stored, broken = _stored_nonzeros(path), []
    for name, layer in masked_layers(model).items():
        assert layer.mask is not None
        nonzero, pattern = _find(stored, name, layer), recipe_of(model)["masks"][name]["pattern"]
        if nonzero is None or nonzero[~layer.mask.cpu()].any() or (pattern and not check_sparsity(nonzero, **pattern)):
            broken.append(name)
    return broken


def stored_sparsity(model: nn.Module, path: Path) -> float:
    """The share of zeros in the file, among the weights that pruning targets; among all if there is no mask."""
    stored = _stored_nonzeros(path)
    layers = masked_layers(model) or {n: m for n, m in compressed_layers(model).items() if m.twin is None}
    found = [_find(stored, name, layer) for name, layer in layers.items()]
    zeros = sum(int((~nonzero).sum()) for nonzero in found if nonzero is not None)
    return zeros / max(sum(layer.raw_weight.numel() for layer in layers.values()), 1)
