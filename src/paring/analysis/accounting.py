"""What a compressed model holds, counted on the weights that it computes with."""

from typing import Any

import torch
from torch import nn

from paring.layers.adoption import uncompiled
from paring.layers.compressed import compressed_layers, masked_layers
from paring.layers.recipe import recipe_of
from paring.sparsity.nm import check_sparsity


@torch.no_grad()
def describe_layers(model: nn.Module) -> list[dict[str, Any]]:
    """One row for each weight. `sparsity` counts all zeros, `masked` only those that a mask holds.

    A `pattern` is given only where the weight has it.
    """
    model = uncompiled(model)
    recipe, layers, rows = recipe_of(model), compressed_layers(model), []
    for name in recipe.get("layers", layers):
        layer = layers[name]
        if layer.twin is not None:
            continue
        weight, source = layer.deployed().weight, layer.input_quantizer
        pattern = recipe.get("masks", {}).get(name, {}).get("pattern")
        pattern = pattern if pattern and check_sparsity(weight, **pattern) else None
        quantizer = layer.weight_quantizer
        rows.append(
            {
                "name": name,
                "weights": weight.numel(),
                "shape": list(weight.shape),
                "sparsity": int((weight == 0).sum()) / weight.numel(),
                "masked": None if layer.mask is None else int((~layer.mask).sum()) / weight.numel(),
                "pattern": pattern and f"{pattern['n']}:{pattern['m']}",
                "weight_bits": quantizer.bits if quantizer is not None and quantizer.calibrated else 32,
                "activation_bits": source.bits if source is not None and source.calibrated else 32,
            }
        )
    return rows


def zero_share(rows: list[dict[str, Any]]) -> float:
    """Zeros among the weights that pruning targets; among all weights if there is no mask."""
    targeted = [row for row in rows if row["masked"] is not None] or rows
    total = sum(row["weights"] for row in targeted)
    return sum(round(row["sparsity"] * row["weights"]) for row in targeted) / total if total else 0.0


def masked_share(model: nn.Module) -> float:
    """The share of targeted weights that masks hold at zero. Cheap enough to log while training."""
    masks = [layer.mask for layer in masked_layers(model).values() if layer.mask is not None]
    return 1 - int(sum(mask.sum() for mask in masks)) / sum(mask.numel() for mask in masks) if masks else 0.0


def skipped_layers(model: nn.Module) -> list[dict[str, str]]:
    return [dict(entry) for entry in recipe_of(uncompiled(model)).get("skipped", [])]
