"""Each layer's format and rounding, for a model that is compressed block by block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from paring.calibration.blockwise.block_fit import FitSettings, Work
from paring.calibration.blockwise.layer_fits import Rounding
from paring.calibration.blockwise.selection import candidates
from paring.callbacks.block_plans import full_fit
from paring.callbacks.context import Context
from paring.config.schema import Config, PluginConfig
from paring.errors import ParingError
from paring.formats.coded import Format
from paring.graph.blocks import Stack
from paring.graph.trees import first_tensor
from paring.layers.coverage import EXCLUDED
from paring.layers.recipe import note_skipped
from paring.layers.selection import matching, nothing_to_do, per_layer
from paring.methods.ptq.widths import formats_within
from paring.targets.weights.backend import WeightsBackend

_JOINED = "the runtime joins it with a layer that is excluded"


def _own_bits(model: nn.Module, settings: PluginConfig, tied: str | bool) -> dict[str, int]:
    given = {glob: own["weight_bits"] for glob, own in (settings.overrides or {}).items() if "weight_bits" in own}
    able = set(weights := candidates(model)) | (
        {tied} if any(isinstance(model.get_submodule(n), nn.Embedding) for n in weights) else set()
    )
    for glob in (glob for glob in given if not matching(model, [glob], "quant.overrides") & able):
        raise ParingError(f"quant.overrides: {glob!r} lies outside the blocks, so name it in blocks.also too")
    return per_layer(model, given, "quant.overrides")


def _formats(config: Config, backend: WeightsBackend, work: Work) -> dict[str, Sequence[Format]]:
    """Return the formats that each layer may get, of which the last is the one without a budget.

    Layers that the runtime joins are excluded together, and take the widest of their own widths.
    """
    stack, settings = backend.stack, config.quant
    model, (embedding, head) = stack.model, stack.ends
    weights, own = candidates(model), _own_bits(model, settings, stack.is_tied and head)
    excluded = matching(model, settings.exclude, "quant.exclude")
    if stack.is_tied:
        excluded |= {embedding} if head in excluded else set()
        own = {embedding: own[head], **own} if head in own else own
    formats: dict[str, Sequence[Format]] = {}
    for names in backend.together(
        [name for name, weight in weights.items() if len(weight) > 1 and _is_kept(stack, work, name)]
    ):
        if excluded.intersection(names):
            for name in names:
                note_skipped(model, name, "quant", EXCLUDED if name in excluded else _JOINED)
            continue
        bits = max(int(own.get(name) or settings.weight_bits) for name in names) if own.keys() & set(names) else None
        pruned = any(name in work.prunings or not work.kept(name, weights[name], pruned=False).all() for name in names)
        pruned |= "prune" in work.callbacks and names[0].startswith(f"{stack.path}.")
        for name in names:
            if options := backend.formats_for(name, weights[name].shape[1], bits, pruned=pruned):
                formats[name] = options if bits is None else options[-1:]
    if not formats:
        raise nothing_to_do(model, "quant")
    return formats


def _is_kept(stack: Stack, work: Work, name: str) -> bool:
    return not name.startswith(tuple(f"{stack.path}.{index}." for index in work.removed))


def plan_rounding(config: Config, backend: WeightsBackend, work: Work, context: Context) -> None:
    """Add each layer's rounding to `work`."""
    quant, options = config.quant, _formats(config, backend, work)
    forms = {name: formats[-1] for name, formats in options.items()}
    if quant.size_budget:
        windows = torch.cat(list(map(first_tensor, context.inputs)))
        forms = formats_within(quant.size_budget, backend, options, work, windows, config.blocks.damping, context)
    searched = quant.calibration in ("mse", "relative")
    rule: Any = "sequential" if quant.rounding == "auto" else quant.rounding
    work.roundings = {name: Rounding(form, rule, searched) for name, form in forms.items()}
    work.rounding_fit = full_fit(config.blocks) if rule == "sequential" else FitSettings()
