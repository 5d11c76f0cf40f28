"""Choosing each layer's number format and rounding rule, for a language model that is compressed block by block.

The `backend` writes the exported file, and knows which formats its runtime supports. `work` lists what is to be done
to the model. `candidates` returns the weight of each layer that may be compressed, by the layer's name.
"""

from typing import Any

from paring import migrations
from paring.calibration.blockwise.layer_fits import LayerRounding
from paring.calibration.blockwise.selection import candidates
from paring.calibration.blockwise.work import FitSettings, Work
from paring.callbacks.block_plans import full_fit
from paring.callbacks.context import Context
from paring.config.schema import Config, PluginConfig
from paring.errors import ParingError
from paring.graph.blocks import Stack
from paring.layers.coverage import EXCLUDED
from paring.layers.recipe import note_skipped
from paring.layers.selection import matching, nothing_to_do, per_layer
from paring.methods.ptq.widths import Choices, plan_within_budget
from paring.targets.weights.backend import WeightsBackend

_JOINED_WITH_EXCLUDED = "the runtime joins it with a layer that is excluded"


def _overridden_bits(stack: Stack, settings: PluginConfig) -> dict[str, int]:
    """Return the weight bits that `quant.overrides` gives to single layers.

    `stack` is the language model, taken apart into its blocks and the rest.
    An embedding that is tied to the head takes the head's bits, unless it is given its own.
    """
    model = stack.model
    head = stack.head_name
    bits_by_glob = {
        glob: entry["weight_bits"] for glob, entry in (settings.overrides or {}).items() if "weight_bits" in entry
    }
    compressible = set(candidates(model))
    # The head's weight is compressed under the name `head_owner`, which is the embedding's if the two are tied.
    if stack.head_owner in compressible:
        compressible.add(head)
    for glob in bits_by_glob:
        if not matching(model, [glob], "quant.overrides") & compressible:
            raise ParingError(f"quant.overrides: {glob!r} lies outside the blocks, so name it in blocks.also too")
    bits = per_layer(model, bits_by_glob, "quant.overrides")
    if head in bits:
        bits.setdefault(stack.head_owner, bits[head])
    return bits


def _formats(settings: PluginConfig, backend: WeightsBackend, work: Work) -> Choices:
    """Return the formats that each layer may get, from the narrowest to the widest.

    Only a size budget, which limits the file's bytes, chooses among them. Without one, a layer gets the widest.

    Layers that the runtime joins into one are treated alike. If one is excluded, all are. If one has an override, all
    take the most bits that any of them has.
    """
    stack = backend.stack
    model = stack.model
    weights = candidates(model)
    overridden = _overridden_bits(stack, settings)
    excluded = matching(model, settings.exclude, "quant.exclude")
    if stack.head_name in excluded:
        excluded.add(stack.head_owner)
    removed_prefixes = tuple(map(stack.prefix, work.removed))
    # Layers with a single output, and those in removed blocks, get no format.
    to_round = [name for name, weight in weights.items() if len(weight) > 1 and not name.startswith(removed_prefixes)]
    formats = {}
    for names in backend.together(to_round):
        if excluded.intersection(names):
            for name in names:
                note_skipped(model, name, "quant", EXCLUDED if name in excluded else _JOINED_WITH_EXCLUDED)
            continue
        bits = None  # the bits that an override sets for these layers, if any does
        if overridden.keys() & names:
            bits = max(overridden.get(name) or settings.weight_bits for name in names)
        # A weight counts as pruned if this run prunes it, or if it has zeros of an earlier pruning that must stay.
        pruned = any(name in work.prunings or not work.kept(weights[name]).all() for name in names)
        # If a callback prunes, it does so later, in each block. Its zeros do not show yet, so they are assumed.
        pruned |= "prune" in work.callbacks and stack.in_blocks(names[0])
        for name in names:
            if supported := backend.formats_for(name, weights[name].shape[1], bits, pruned=pruned):
                formats[name] = supported if bits is None else supported[-1:]  # an override leaves the budget no choice
    if not formats:
        raise nothing_to_do(model, "quant")
    return formats


def plan_rounding(config: Config, backend: WeightsBackend, work: Work, context: Context) -> None:
    """Add each layer's format and rounding rule to `work`, which lists what is to be done to the layers.

    If the run has already chosen the formats that meet the size budget, that plan is used again.
    """
    quant = config.quant
    formats_by_layer = _formats(quant, backend, work)
    planned = {}  # the title of the format that a budget gives each layer
    if quant.size_budget:
        if "plan_bits" not in context.findings:
            context.report("plan_bits", plan_within_budget(config, backend, formats_by_layer, work, context))
        planned = migrations.formats_in_plan(context.findings["plan_bits"])
    searches_ranges = quant.calibration in ("mse", "relative")  # these two look for the range with the least error
    rule: Any = "sequential" if quant.rounding == "auto" else quant.rounding
    for name, formats in formats_by_layer.items():
        # A layer gets the format that the budget has planned for it, or else the widest.
        chosen = next((form for form in formats if form.title == planned.get(name)), formats[-1])
        work.roundings[name] = LayerRounding(chosen, rule, searches_ranges)
    # Only "sequential" refits the layers as the config's `blocks` section says. The other rules take the defaults.
    work.rounding_fit = full_fit(config.blocks) if rule == "sequential" else FitSettings()
