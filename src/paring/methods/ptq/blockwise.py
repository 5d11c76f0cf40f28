"""Each layer's format and rounding, for a model that is compressed block by block."""

from typing import Any

from paring import migrations
from paring.calibration.blockwise.layer_fits import Rounding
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

_JOINED = "the runtime joins it with a layer that is excluded"


def _overridden_bits(stack: Stack, settings: PluginConfig) -> dict[str, int]:
    """Return the weight bits that `quant.overrides` gives to single layers.

    An embedding that is tied to the head takes the head's bits, unless it is given its own.
    """
    model = stack.model
    head = stack.head_name
    bits_by_glob = {
        glob: entry["weight_bits"] for glob, entry in (settings.overrides or {}).items() if "weight_bits" in entry
    }
    reachable = set(candidates(model))
    if stack.head_owner in reachable:
        reachable.add(head)
    for glob in bits_by_glob:
        if not matching(model, [glob], "quant.overrides") & reachable:
            raise ParingError(f"quant.overrides: {glob!r} lies outside the blocks, so name it in blocks.also too")
    bits = per_layer(model, bits_by_glob, "quant.overrides")
    if head in bits:
        bits.setdefault(stack.head_owner, bits[head])
    return bits


def _formats(settings: PluginConfig, backend: WeightsBackend, work: Work) -> Choices:
    """Return the formats that each layer may get. Without a size budget, a layer gets the last of its formats.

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
    kept = [name for name, weight in weights.items() if len(weight) > 1 and not name.startswith(removed_prefixes)]
    formats = {}
    for names in backend.together(kept):
        if excluded.intersection(names):
            for name in names:
                note_skipped(model, name, "quant", EXCLUDED if name in excluded else _JOINED)
            continue
        bits = None
        if overridden.keys() & names:
            bits = max(overridden.get(name) or settings.weight_bits for name in names)
        pruned = any(name in work.prunings or not work.kept(weights[name]).all() for name in names)
        # A pruning callback has yet to run on each block, so none of its zeros shows here.
        pruned |= "prune" in work.callbacks and stack.in_blocks(names[0])
        for name in names:
            if options := backend.formats_for(name, weights[name].shape[1], bits, pruned=pruned):
                formats[name] = options if bits is None else options[-1:]
    if not formats:
        raise nothing_to_do(model, "quant")
    return formats


def plan_rounding(config: Config, backend: WeightsBackend, work: Work, context: Context) -> None:
    """Add each layer's rounding to `work`. A plan for the size budget that the run has made already is kept."""
    quant = config.quant
    options = _formats(quant, backend, work)
    planned = {}  # the title of the format that a budget gives each layer
    if quant.size_budget:
        if "plan_bits" not in context.findings:
            context.report("plan_bits", plan_within_budget(config, backend, options, work, context))
        planned = migrations.formats_in_plan(context.findings["plan_bits"])
    searches_ranges = quant.calibration in ("mse", "relative")
    rule: Any = "sequential" if quant.rounding == "auto" else quant.rounding
    for name, forms in options.items():
        form = next((form for form in forms if form.title == planned.get(name)), forms[-1])
        work.roundings[name] = Rounding(form, rule, searches_ranges)
    work.rounding_fit = full_fit(config.blocks) if rule == "sequential" else FitSettings()
