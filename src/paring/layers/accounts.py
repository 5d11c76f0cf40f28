"""What a compressed model holds, counted on the weights that it computes with.

A model's "recipe" is the record of what was done to it. A layer's mask is True for each weight that is kept.
"""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from paring.formats.nm import check_sparsity
from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.layers.adoption import uncompiled
from paring.layers.compressed import compressed_layers, masked_layers
from paring.layers.coverage import weights_of
from paring.layers.quantizers.tensors import ActivationQuantizer, Quantizer
from paring.layers.recipe import recipe_of
from paring.layers.watching import hooked
from paring.records.summaries import LayerRow, Note


@torch.no_grad()
def describe_layers(model: nn.Module) -> list[LayerRow]:
    """Return one row for each weight. `sparsity` counts all zeros, and `masked` counts only the masked ones.

    A row has a `pattern` such as "2:4" only if the weight really has the pattern that its mask promises.
    """
    model = uncompiled(model)
    recipe = recipe_of(model)
    layers = compressed_layers(model)
    masks = recipe.get("masks", {})
    rows = []
    for name in recipe.get("layers", layers):  # the recipe has the names in the order in which the layers run
        layer = layers[name]
        if layer.tied_to is not None:  # it shares the weight of another layer, which gets the row
            continue
        weight = layer.deployed().weight  # after masking, folding and rounding
        pattern = masks[name]["pattern"] if name in masks else None
        rows.append(
            LayerRow(
                name=name,
                weights=weight.numel(),
                shape=list(weight.shape),
                sparsity=int((weight == 0).sum()) / weight.numel(),
                masked=None if layer.mask is None else int((~layer.mask).sum()) / weight.numel(),
                pattern=f"{pattern['n']}:{pattern['m']}" if pattern and check_sparsity(weight, **pattern) else None,
                weight_bits=_bits_of(layer.weight_quantizer),
                activation_bits=_bits_of(layer.input_quantizer),
            )
        )
    return rows


def _bits_of(quantizer: Quantizer | None) -> int:
    """Return the bits that a quantizer rounds to, or 32 if there is none or it is not calibrated yet."""
    return quantizer.bits if quantizer is not None and quantizer.calibrated else 32


def zero_share(rows: list[LayerRow]) -> float:
    """Return the share of zeros in the layers that have a mask, or in all layers if none has one."""
    targeted = [row for row in rows if row["masked"] is not None] or rows
    total = sum(row["weights"] for row in targeted)
    return sum(round(row["sparsity"] * row["weights"]) for row in targeted) / total if total else 0.0


def masked_share(model: nn.Module) -> float:
    """Return the share of masked weights in the layers that have a mask. It is cheap enough to log while training."""
    masks = [layer.mask for layer in masked_layers(model).values() if layer.mask is not None]
    if not masks:
        return 0.0
    return 1 - int(sum(mask.sum() for mask in masks)) / sum(mask.numel() for mask in masks)


def skipped_layers(model: nn.Module) -> list[Note]:
    """Return each layer or parameter that a method has left alone, with the reason."""
    return deepcopy(recipe_of(uncompiled(model)).get("skipped", []))


@torch.no_grad()
def compressed_share(model: nn.Module) -> dict[str, float]:
    """Return the number of the model's weights, and the shares of them that are compressed in each way.

    The key `weights` counts the values in every parameter of two or more dimensions, whatever module owns it. `pruned`
    is the share that lies in layers with a mask, `quantized` in layers with a weight quantizer, and `compressed` in
    layers with either. `zeros` is the share that is zero as the model runs.
    """
    model = uncompiled(model)
    layers = {layer.parameter: layer for layer in compressed_layers(model).values() if layer.tied_to is None}
    total = 0
    counts = dict.fromkeys(("pruned", "quantized", "compressed", "zeros"), 0)
    for weight in weights_of(model).values():
        values: Tensor = weight
        layer = layers.get(weight)
        if layer is not None:
            quantizer = layer.weight_quantizer
            # A quantizer that is not calibrated yet has no grid to round to.
            values = layer.deployed().weight if quantizer is None or quantizer.calibrated else layer.masked_weight()
            if layer.mask is not None:
                counts["pruned"] += values.numel()
            if quantizer is not None:
                counts["quantized"] += values.numel()
            if layer.mask is not None or quantizer is not None:
                counts["compressed"] += values.numel()
        total += values.numel()
        counts["zeros"] += int((values == 0).sum())
    return {"weights": total, **{key: count / max(total, 1) for key, count in counts.items()}}


def clipped_shares(model: nn.Module, inputs: Inputs) -> dict[str, float]:
    """Return, for each activation quantizer, the share of its values on `inputs` that lie beyond twice its range.

    If the weights have blown up, clipping keeps the outputs finite and hides the damage. These shares reveal it.
    """
    shares: dict[str, float] = {}

    def record_share(name: str, quantizer: ActivationQuantizer, args: tuple[Tensor], output: object) -> None:
        x = quantizer.clamped(quantizer.unrounded(args[0]))  # the values as they are just before rounding
        largest_on_grid = max(map(abs, quantizer.bounds)) * quantizer.scale(x)
        shares[name] = float((x.abs() > 2 * largest_on_grid).float().mean())

    hooks = {
        module: partial(record_share, name)
        for name, module in model.named_modules()
        if isinstance(module, ActivationQuantizer) and module.active
    }
    with hooked(hooks):  # registers them as forward hooks
        probe(model, inputs)  # the hooks fill `shares`
    return shares
