"""Pruning a model by magnitude or by another score: unstructured, in blocks, or N:M (keeping N of every M weights).

A mask is true where a weight is kept. `keepable_weights` gives the weights that earlier pruning has left. A layer's
`raw_weight` is its weight before any mask or rounding.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.scores import erk_sparsities
from paring.errors import ParingError, require_choice
from paring.formats import unstructured
from paring.formats.nm import Pattern, nm_mask, require_pattern
from paring.graph.inputs import Batch, Inputs
from paring.graph.loaders import model_inputs, reading_of
from paring.graph.trees import NamedTensors
from paring.graph.weights import TABLES
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import CompressedLayer, NamedLayers, masked_layers
from paring.layers.computed import originals_of
from paring.layers.coverage import UNMAPPED, WantedSparsity, warn_if_off_target
from paring.layers.gradients import Evidence
from paring.layers.masks import Layers, keepable_weights, open_masks, set_mask
from paring.layers.recipe import note_skipped
from paring.layers.scores import Score, positive, scores_of
from paring.layers.selection import LayerTypes, nothing_to_do, per_layer, select

_BELOW_ZERO = -1e-30  # lower than any magnitude


def prunable_layers(
    model: nn.Module,
    *,
    exclude: Collection[str] = (),
    layer_types: LayerTypes | None = None,
    min_inputs: int = 1,
    example_input: Inputs | None = None,
) -> NamedLayers:
    """Return the layers to prune, with a shared weight listed once. The others are noted as skipped.

    A layer needs at least `min_inputs` input channels in each conv group. For N:M pruning, that is M.
    """
    layers = make_compressible(model, example_input)
    chosen = select(model, "prune", exclude, layer_types)
    for name, layer in list(chosen.items()):
        if isinstance(layer, TABLES) and layer_types is None:  # `TABLES` are the classes of embeddings
            note_skipped(model, name, "prune", "an embedding is pruned only if layer_types names it")
            del chosen[name]
    spared_by_weight = {layer.parameter: layer for name, layer in layers.items() if name not in chosen}
    result = {}
    for name, layer in chosen.items():
        input_width = layer.raw_weight.shape[1]
        spared = spared_by_weight.get(layer.parameter)
        if input_width < min_inputs:
            note_skipped(model, name, "prune", f"input channels per group: {input_width}, fewer than m={min_inputs}")
        elif spared is not None:
            sharer = "embedding" if isinstance(spared, TABLES) else "excluded layer"
            note_skipped(model, name, "prune", f"it shares its weight with an {sharer}")
        elif layer.tied_to is None:  # a tied layer is pruned through the layer whose weight it shares
            result[name] = layer
    if not result:
        raise nothing_to_do(model, "prune")
    return result


def nm_pattern(n: int, m: int, mask_algo: str) -> Pattern:
    """Return the N:M pattern that these options describe, and refuse invalid options."""
    require_pattern(n, m, mask_algo)
    # With `dims` 2, the pattern holds along the outputs as well as along the inputs.
    return {"n": n, "m": m, "dims": 1 if mask_algo == "mask_1d" else 2}


def layer_ratios(model: nn.Module, layers: Layers, ratios: Mapping[str, float]) -> dict[str, float]:
    """Return each layer's sparsity from a map of globs. A layer that the map does not cover stays dense."""
    for glob, ratio in ratios.items():
        unstructured.require_sparsity(ratio, f"prune.ratios[{glob}]")
    by_layer = per_layer(model, ratios, "prune.ratios")
    result = {}
    for name in layers:
        if name in by_layer:
            result[name] = by_layer[name]
        else:
            note_skipped(model, name, "prune", UNMAPPED)
    if not result:
        raise nothing_to_do(model, "prune")
    return result


@torch.no_grad()
def magnitude_masks(
    layers: Layers,
    sparsity: WantedSparsity = None,
    *,
    threshold: float | None = None,
    scope: str = "global",
    block: Sequence[int] = (1, 1),
    scores: NamedTensors | None = None,
) -> NamedTensors:
    """Return masks by `scores`, or else by magnitude. Weights that are masked already rank lowest, and stay masked.

    With `scope="global"`, the weights of all layers are ranked together. With "uniform" each layer gets the same
    sparsity, and with "erk" (Erdos-Renyi-Kernel) each gets one that follows from its shape. `sparsity` may also be a
    map from layer names to sparsities. With `threshold`, the scores below that are pruned instead. `block` is the
    (outputs, inputs) of the patches of weights that are pruned together.
    """
    kept = {name: keepable_weights(layer) for name, layer in layers.items()}
    floor = _BELOW_ZERO  # the score of a masked weight, which lies below all others
    if scores is not None:
        lowest_score = min(float(score.min()) for score in scores.values())  # which may be negative
        floor = 2 * min(lowest_score, _BELOW_ZERO)  # doubling a negative number puts it lower still
    importances = [
        torch.where(kept[name], layer.raw_weight.abs() if scores is None else scores[name], floor)
        for name, layer in layers.items()
    ]
    wanted = sparsity or 0.0  # `sparsity` is None where a threshold is given
    if scope != "global" and not isinstance(wanted, Mapping):
        ratios = erk_sparsities([x.shape for x in importances], wanted) if scope == "erk" else [wanted] * len(layers)
        wanted = dict(zip(layers, ratios, strict=True))
    if threshold is not None:
        masks = [unstructured.threshold_mask(importance, threshold, block) for importance in importances]
    elif isinstance(wanted, Mapping):
        # `block_masks` ranks a list of tensors together, so each layer gets a call of its own.
        by_name = zip(layers, importances, strict=True)
        masks = [unstructured.block_masks([importance], wanted[name], block)[0] for name, importance in by_name]
    else:
        masks = unstructured.block_masks(importances, wanted, block)
    return {name: mask & kept[name] for name, mask in zip(layers, masks, strict=True)}


def _evidence_in(model: nn.Module, batches: Iterable[Any]) -> Evidence:
    """Return a caller's batches as the data for a score. Batches without a target are not used for gradients."""

    def labelled() -> Iterator[Batch]:
        split_batch = None
        for batch in batches:
            # The first batch shows how to split a batch into inputs and target.
            split_batch = split_batch or reading_of(model, batch)
            inputs, target = split_batch(batch)
            if target is not None:
                yield inputs, target

    return Evidence(lambda: model_inputs(model, batches), labelled)


def prune_magnitude(
    model: nn.Module,
    sparsity: WantedSparsity = None,
    *,
    threshold: float | None = None,
    scope: str = "global",
    block: Sequence[int] = (1, 1),
    exclude: Collection[str] = (),
    layer_types: LayerTypes | None = None,
    example_input: Inputs | None = None,
    score: Score = "magnitude",
    batches: Iterable[Any] = (),
) -> None:
    """Mask the weights of smallest magnitude, in place. `sparsity` may map globs to ratios.

    `score` ranks the weights in another way. A score that needs data gets it from `batches`, and one that needs
    gradients gets those of the cross-entropy.
    """
    require_choice("scope", scope, ("global", "uniform", "erk"))
    if (sparsity is None) == (threshold is None):
        raise ParingError("give either a sparsity or a threshold")
    if sparsity is not None and not isinstance(sparsity, Mapping):
        unstructured.require_sparsity(sparsity)
    if threshold is not None and not threshold > 0:  # written this way, it refuses NaN too
        raise ParingError(f"threshold={threshold} must be above 0")
    if len(block) != 2 or min(block) < 1:
        raise ParingError(f"block={block} must be two positive sizes: output channels, input channels")
    model = uncompiled(model)
    layers = prunable_layers(model, exclude=exclude, layer_types=layer_types, example_input=example_input)
    if isinstance(sparsity, Mapping):
        sparsity = layer_ratios(model, layers, sparsity)
        layers = {name: layers[name] for name in sparsity}
    open_masks(model, layers)
    scores = scores_of(model, layers, score, _evidence_in(model, batches))
    masks = magnitude_masks(layers, sparsity, threshold=threshold, scope=scope, block=block, scores=scores)
    for name, mask in masks.items():
        set_mask(layers[name], mask)
    warn_if_off_target(layers, sparsity)


@torch.no_grad()
def set_nm_mask(layer: CompressedLayer, n: int, m: int, mask_algo: str, scores: Tensor | None = None) -> None:
    """Set an N:M mask among the weights that earlier methods have left, by `scores` or else by magnitude."""
    kept = keepable_weights(layer)
    # `nm_mask` ranks by magnitude, so scores are first made positive, in the same order.
    importance = layer.raw_weight if scores is None else positive(scores)
    set_mask(layer, nm_mask(importance * kept, n, m, mask_algo) & kept)


def prune_nm(
    model: nn.Module,
    n: int = 2,
    m: int = 4,
    *,
    mask_algo: str = "mask_1d",
    straight_through: bool = False,
    exclude: Collection[str] = (),
    layer_types: LayerTypes | None = None,
    example_input: Inputs | None = None,
    score: Score = "magnitude",
    batches: Iterable[Any] = (),
) -> None:
    """Keep `n` of every `m` input channels, in place. With `straight_through` the pruned weights still train."""
    pattern = nm_pattern(n, m, mask_algo)
    model = uncompiled(model)
    layers = prunable_layers(model, exclude=exclude, layer_types=layer_types, min_inputs=m, example_input=example_input)
    open_masks(model, layers, pattern, straight_through=straight_through)
    scores = scores_of(model, layers, score, _evidence_in(model, batches)) or {}  # there are none for "magnitude"
    for name, layer in layers.items():
        set_nm_mask(layer, n, m, mask_algo, scores.get(name))


@torch.no_grad()
def decay_pruned_weights(model: nn.Module, decay: float) -> None:
    """Add decay x weight to the gradient of each pruned weight, as SR-STE does (Zhou et al., 2021)."""
    for layer in masked_layers(uncompiled(model)).values():
        # A weight is one parameter, or is computed from several "originals", as under `weight_norm`.
        trained = [p for p in (originals_of(layer).values() or [layer.parameter]) if p.grad is not None]
        if trained and layer.mask is not None:
            with torch.enable_grad():
                weight = layer.raw_weight
            # The pruned values are passed back through the weight as its gradient, and so reach those parameters.
            pruned_values = torch.where(layer.mask, 0.0, weight)
            gradients = torch.autograd.grad(weight, trained, pruned_values, materialize_grads=True)
            for parameter, gradient in zip(trained, gradients, strict=True):
                assert parameter.grad is not None
                parameter.grad.add_(gradient, alpha=decay)
