"""From compressed layers to the folder that ships, with an account of what it holds."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.block_fit import Result, Work, weight_in
from paring.errors import ParingWarning
from paring.formats.groups import Coded, Format, coded
from paring.formats.nm import check_sparsity
from paring.graph.blocks import Stack
from paring.layers.compressed import CompressedLayer, compressed_layers
from paring.layers.plain import plain_state
from paring.layers.recipe import recipe_of
from paring.records.summaries import LayerRow, Note
from paring.run.language.plans import candidates, format_for
from paring.run.language.walk import read_results
from paring.targets.transformers.model_folder import ModelFolder, packing, packs


class Shipment:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.folder = ModelFolder(model.config, dtype)
        self.rows: list[LayerRow] = []
        self.skipped: list[Note] = recipe_of(model).get("skipped", [])
        self.broken: list[str] = []
        """The layers that lack the pattern which they were given."""

    def add_layer(
        self, name: str, layer: nn.Module, result: Result, form: Format | None, pruned: bool, pattern: Any
    ) -> None:
        """`pattern` has the keywords of `check_sparsity`."""
        weight = weight_in(result)
        if isinstance(result, Coded) and form is not None:
            self.folder.add_coded(name, layer, result, form)
            if not packs(layer):
                message = (
                    "transformers loads only plain linear layers in the compressed-tensors format, so others, such as "
                    "Conv1D, embeddings and Mamba's, are stored rounded but unpacked, and are no smaller"
                )
                warnings.warn(message, ParingWarning, stacklevel=1)
        else:
            self.folder.add_weight(name, layer, weight)
        holds, zeros = pattern and check_sparsity(weight, **pattern), int((weight == 0).sum()) / weight.numel()
        self.broken += [name] * bool(pattern and not holds)
        self.rows.append(
            {
                "name": name,
                "weights": weight.numel(),
                "shape": list(weight.shape),
                "sparsity": zeros,
                "masked": zeros if pruned else None,
                "pattern": f"{pattern['n']}:{pattern['m']}" if holds else None,
                "weight_bits": 32 if form is None else form.bits,
                "activation_bits": 32,
            }
        )

    def add_others(self, state: Mapping[str, Tensor]) -> None:
        for key in (key for key in state if key not in self.folder.digests):
            self.folder.add(key, state[key])


def from_blocks(stack: Stack, work: Work, results: Path) -> Shipment:
    """Each of the dense model's blocks is freed once it has been taken."""
    shipment, weights = Shipment(stack.model, stack.dtype), candidates(stack.model)

    def add(name: str, result: Result) -> None:
        pruning, rounding, layer = work.prunings.get(name), work.roundings.get(name), stack.model.get_submodule(name)
        form = rounding.form if rounding else None
        shipment.add_layer(name, layer, result, form, bool(pruning), pruning and pruning.pattern)

    for index in range(len(stack)):
        found = {f"{stack.path}.{index}.{name}": result for name, result in read_results(results, index)}
        for name in stack.layers(index):
            add(name, found.get(name, weights.pop(name)))
        shipment.add_others(stack.blocks[index].state_dict(prefix=f"{stack.path}.{index}."))
        stack.release(index)
    for name, weight in weights.items():
        add(name, work.without_data(name, weight))
    shipment.add_others(stack.outside)
    return shipment


def _coded(layer: CompressedLayer, form: Format) -> Coded:
    """The scales are then rounded to the checkpoint's precision."""
    assert layer.weight_quantizer is not None
    weight = layer.deployed().weight
    scale, low, _ = (
        form.groups(part.expand_as(weight))[..., 0] for part in layer.weight_quantizer.grid(layer.masked_weight())
    )
    found = coded(weight, scale, torch.full_like(scale, 1 << form.bits - 1) if form.symmetric else -low, form)
    return found._replace(scales=form.stored(scale))


def require_packable(model: nn.Module, settings: Mapping[str, Any]) -> None:
    """Before a training, what `from_slots` will need after it."""
    for name, layer in compressed_layers(model).items():
        if layer.weight_quantizer is not None:
            packing()
            format_for(name, layer.raw_weight.shape[1], layer.weight_quantizer.bits, settings, torch.float32)


def from_slots(model: nn.Module, settings: Mapping[str, Any], dtype: torch.dtype) -> Shipment:
    """Of a model that the methods have acted on as a whole. `settings` are those of `quant`."""
    shipment, masks = Shipment(model, dtype), recipe_of(model).get("masks", {})
    for name, layer in compressed_layers(model).items():
        grid, weight = layer.weight_quantizer, layer.deployed().weight
        form = None if grid is None else format_for(name, weight.shape[1], grid.bits, settings, dtype)
        pattern = masks[name]["pattern"] if name in masks else None
        shipment.add_layer(name, layer, weight if form is None else _coded(layer, form), form, name in masks, pattern)
    repeats = model.state_dict().keys() & dict(model.named_parameters(remove_duplicate=False)).keys()
    repeats -= dict(model.named_parameters()).keys()
    state = {key: t for key, t in plain_state(model).items() if key not in repeats and not key.endswith("earlier_mask")}
    shipment.add_others({key: t.to(dtype) if t.is_floating_point() else t for key, t in state.items()})
    return shipment
