"""What a compressed model holds, counted on the weights that it computes with."""

import torch
from torch import Tensor, nn

from paring.formats.nm import check_sparsity
from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.layers.adoption import uncompiled
from paring.layers.compressed import compressed_layers, masked_layers
from paring.layers.coverage import weights_of
from paring.layers.quantizers.gates import FUNCTIONS
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import recipe_of
from paring.records.summaries import LayerRow, Note


@torch.no_grad()
def describe_layers(model: nn.Module) -> list[LayerRow]:
    """One row for each weight. `sparsity` counts all zeros, `masked` only those that a mask holds.

    A `pattern` is given only where the weight has it.
    """
    model = uncompiled(model)
    recipe, layers, rows = recipe_of(model), compressed_layers(model), list[LayerRow]()
    for name in recipe.get("layers", layers):
        layer = layers[name]
        if layer.twin is not None:
            continue
        weight, source = layer.deployed().weight, layer.input_quantizer
        pattern = recipe["masks"][name]["pattern"] if name in recipe.get("masks", {}) else None
        pattern = pattern if pattern and check_sparsity(weight, **pattern) else None
        quantizer = layer.weight_quantizer
        rows.append(
            {
                "name": name,
                "weights": weight.numel(),
                "shape": list(weight.shape),
                "sparsity": int((weight == 0).sum()) / weight.numel(),
                "masked": None if layer.mask is None else int((~layer.mask).sum()) / weight.numel(),
                "pattern": f"{pattern['n']}:{pattern['m']}" if pattern else None,
                "weight_bits": quantizer.bits if quantizer is not None and quantizer.calibrated else 32,
                "activation_bits": source.bits if source is not None and source.calibrated else 32,
            }
        )
    return rows


def zero_share(rows: list[LayerRow]) -> float:
    """Zeros among the weights that pruning targets; among all weights if there is no mask."""
    targeted = [row for row in rows if row["masked"] is not None] or rows
    total = sum(row["weights"] for row in targeted)
    return sum(round(row["sparsity"] * row["weights"]) for row in targeted) / total if total else 0.0


def masked_share(model: nn.Module) -> float:
    """The share of targeted weights that masks hold at zero. Cheap enough to log while training."""
    masks = [layer.mask for layer in masked_layers(model).values() if layer.mask is not None]
    return 1 - int(sum(mask.sum() for mask in masks)) / sum(mask.numel() for mask in masks) if masks else 0.0


def skipped_layers(model: nn.Module) -> list[Note]:
    """Each layer or parameter that a method has left alone, with the reason."""
    return [entry.copy() for entry in recipe_of(uncompiled(model)).get("skipped", [])]


@torch.no_grad()
def compressed_share(model: nn.Module) -> dict[str, float]:
    """`weights` counts every parameter of two or more dimensions, whatever owns it. The others are shares of that.

    `pruned` have a mask, `quantized` are on a grid, `compressed` are either, and `zeros` are zero as the model runs.
    """
    model = uncompiled(model)
    layers = {id(layer.parameter): layer for layer in compressed_layers(model).values() if layer.twin is None}
    total, counts = 0, dict.fromkeys(("pruned", "quantized", "compressed", "zeros"), 0)
    for weight in weights_of(model).values():
        layer = layers.get(id(weight))
        pruned = layer is not None and layer.mask is not None
        quantized = layer is not None and layer.weight_quantizer is not None
        started = layer is not None and (layer.weight_quantizer is None or layer.weight_quantizer.calibrated)
        values = weight if layer is None else layer.deployed().weight if started else layer.masked_weight()
        total += (size := values.numel())
        for key, count in zip(counts, (pruned, quantized, pruned or quantized), strict=False):
            counts[key] += size * count
        counts["zeros"] += int((values == 0).sum())
    return {"weights": total, **{key: count / max(total, 1) for key, count in counts.items()}}


def clipped_shares(model: nn.Module, inputs: Inputs) -> dict[str, float]:
    """For each activation quantizer, the share of its values on `inputs` that lie far beyond its range.

    After a scale that blew the weights up, clipping keeps the outputs finite and hides the damage.
    """
    shares: dict[str, float] = {}

    def count(name: str, quantizer: ActivationQuantizer, x: Tensor) -> None:
        x = quantizer.within(x if quantizer.function is None else FUNCTIONS[quantizer.function](x))
        values = x if quantizer.ceiling is None else x.clamp(0, quantizer.ceiling)
        widest = max(-quantizer.bounds[0], quantizer.bounds[1]) * quantizer.scale(x)
        shares[name] = float((values.abs() > 2 * widest).float().mean())

    hooks = [
        module.register_forward_pre_hook(lambda quantizer, args, name=name: count(name, quantizer, args[0]))
        for name, module in model.named_modules()
        if isinstance(module, ActivationQuantizer) and module.active
    ]
    try:
        probe(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return shares
