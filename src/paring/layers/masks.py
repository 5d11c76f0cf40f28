"""Giving layers masks, and changing those masks without ever losing a zero that an earlier method set.

A mask is true where a weight is kept. The model's recipe, which records what was done to it, has an entry for each:

    pattern            the N:M pattern that the mask follows, or None
    straight_through   the pruned weights go on training, so that a later mask may bring them back
    held               the layer has a buffer `earlier_mask`, whose zeros every later mask must keep
    inherited          the mask holds zeros that the starting weights already had
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from paring.errors import name_some, warn
from paring.formats.nm import Pattern, find_pattern
from paring.formats.unstructured import calculate_density, has_pruned_zeros
from paring.graph.weights import TABLES, transposed_if_needed
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import CompressedLayer, compressed_layers, layer_at
from paring.layers.coverage import warn_if_missed
from paring.layers.recipe import MaskEntry, note_fallback, recipe_of

Layers = Mapping[str, CompressedLayer]
"""The layers that a method acts on, by name."""
Entries = Mapping[str, MaskEntry]
_CLEARLY_PRUNED = 0.05  # a model counts as pruned if some layer has at least this share of zeros


def install_masks(model: nn.Module, entries: Entries) -> None:
    """Give each layer of `entries` a mask of ones unless it has a mask, and record that in the recipe."""
    for name, entry in entries.items():
        layer = layer_at(model, name)
        if layer.mask is None:
            layer.mask = torch.ones_like(layer.raw_weight, dtype=torch.bool)
        if not entry.get("held"):
            layer._buffers.pop("earlier_mask", None)
        elif "earlier_mask" not in layer._buffers:
            layer.register_buffer("earlier_mask", layer.mask.clone())
        for module in compressed_layers(model).values():
            # The setting applies to the layer itself, and to each layer that shares its weight.
            if layer in (module, module.tied_to):
                module.straight_through = entry["straight_through"]
    recipe_of(model).setdefault("masks", {}).update(entries)


def open_masks(
    model: nn.Module,
    layers: Layers,
    pattern: Pattern | None = None,
    *,
    straight_through: bool = False,
    regrow: bool = False,
) -> None:
    """Prepare `layers` for pruning: give them masks, and record the N:M pattern that the masks will have.

    With `straight_through` or `regrow`, pruned weights can come back. The layer then keeps a copy of its present mask
    as `earlier_mask`, and the weights which that copy prunes never come back.
    """
    keep_zeros(model)  # if the weights come pruned already, this masks their zeros
    present = recipe_of(model).get("masks", {})
    entries: dict[str, MaskEntry] = {}
    for name, layer in layers.items():
        old_entry = present.get(name, MaskEntry(pattern=None, straight_through=False))
        entries[name] = {"pattern": pattern or old_entry.get("pattern"), "straight_through": straight_through}
        if straight_through and layer.straight_through:  # the layer goes on as before, with any earlier mask
            held = old_entry.get("held")
        else:
            # Any old copy is dropped. `install_masks` makes a new one if there are zeros that could come back.
            layer._buffers.pop("earlier_mask", None)
            held = (straight_through or regrow) and not keepable_weights(layer).all()
        if held:
            entries[name]["held"] = True
    if any(entry != present.get(name) for name, entry in entries.items()):  # a repeated call does not warn again
        warn_if_missed(model, "prune", layers.values())  # warns if `layers` leave out many of the model's weights
    install_masks(model, entries)


def keepable_weights(layer: CompressedLayer) -> Tensor:
    """Return a mask of the weights that the layer's next mask may keep.

    That is its present mask. If its pruned weights go on training, only the zeros of `earlier_mask` are ruled out.
    """
    mask = layer._buffers.get("earlier_mask") if layer.straight_through else layer.mask
    return torch.ones_like(layer.raw_weight, dtype=torch.bool) if mask is None else mask


@torch.no_grad()
def set_mask(layer: CompressedLayer, mask: Tensor) -> None:
    """Set the layer's mask, keeping the zeros of any earlier mask.

    The pruned weights are also set to zero, unless they go on training, or the weight is computed from other
    parameters, as under `weight_norm`.
    """
    assert layer.mask is not None
    layer.mask.copy_(mask)
    earlier = layer._buffers.get("earlier_mask")
    if earlier is not None:
        layer.mask &= earlier
    if not layer.straight_through and not layer.computed:
        # A mask has the outputs on its first axis, while a parameter such as a transposed conv's has the inputs there.
        layer.parameter.masked_fill_(~transposed_if_needed(layer, layer.mask), 0)


@torch.no_grad()
def keep_zeros(model: nn.Module, keep: bool = True) -> None:
    """Mask the zeros of weights that were pruned elsewhere, so that training and rounding leave them zero.

    Every method does this by itself on a model without masks. Call it first, with `keep=False`, to stop that.
    """
    model = uncompiled(model)
    recipe = recipe_of(model)
    if not keep:
        recipe["keep_zeros"] = False
    if "masks" in recipe or not recipe.get("keep_zeros", True):
        return
    pruned = {}
    for name, layer in make_compressible(model).items():
        # These zeros do not come from pruning: a rounded weight has many, and an embedding may have a padding row.
        has_other_zeros = name in recipe.get("rounded", ()) or isinstance(layer, TABLES)
        if not layer.tied_to and not has_other_zeros and has_pruned_zeros(layer.raw_weight):
            pruned[name] = layer
    # Leave the model alone if no layer is clearly pruned, which includes the case that `pruned` is empty.
    if all(calculate_density(layer.raw_weight) > 1 - _CLEARLY_PRUNED for layer in pruned.values()):
        return
    pattern_names = set()
    for name, layer in pruned.items():
        pattern = find_pattern(layer.raw_weight)  # the N:M pattern that the zeros follow, or None
        install_masks(model, {name: {"pattern": pattern, "straight_through": False, "inherited": True}})
        set_mask(layer, layer.raw_weight != 0)
        pattern_name = f"{pattern['n']}:{pattern['m']}" if pattern else "unstructured"
        pattern_names.add(pattern_name)
        note_fallback(model, name, f"the {pattern_name} zeros of its starting weights are kept")
    message = (
        f"the starting weights of {len(pruned)} layers are pruned already ({name_some(sorted(pattern_names))}), "
        "and their zeros are kept; see keep_zeros to let them grow back"
    )
    warn(message, stacklevel=2)


def follow_stored_masks(model: nn.Module, stored: Entries) -> None:
    """Give the model the `stored` mask entries of a checkpoint, if only the inherited masks differ from its own.

    Which masks a model inherits depends on its starting weights, so on resume the checkpoint decides that.
    """

    def not_inherited(entries: Entries) -> dict[str, object]:
        """Return the settings of the masks that a pruning method has made."""
        return {name: (e["pattern"], e["straight_through"]) for name, e in entries.items() if not e.get("inherited")}

    present = recipe_of(model).get("masks", {})
    layers = compressed_layers(model)
    if present != stored and not_inherited(present) == not_inherited(stored) and stored.keys() <= layers.keys():
        for name in recipe_of(model).pop("masks", {}):
            layers[name].mask = None
        if stored:
            install_masks(model, stored)
