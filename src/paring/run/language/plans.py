"""From a config to what is done to each layer of a language model."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.greedy import least_harmful
from paring.calibration.blockwise.block_fit import FitSettings, Work
from paring.calibration.blockwise.depth import SkippedBlocks
from paring.calibration.blockwise.layer_fits import Pruning, Rounding
from paring.callbacks.context import Context
from paring.config.language import through_callbacks
from paring.config.schema import Config
from paring.errors import ParingError, name_some
from paring.formats.coded import Format
from paring.graph.blocks import Stack, macs_of
from paring.graph.weights import turned
from paring.layers.coverage import EXCLUDED, OUTSIDE
from paring.layers.recipe import note_skipped, recipe_of
from paring.layers.scores import answer_of, positive, rule_for
from paring.layers.selection import matching, nothing_to_do, per_layer
from paring.run.language.callbacks import BlockCallback
from paring.run.language.widths import formats_within
from paring.targets.language import LanguageTarget
from paring.tasks.causal_lm.text_windows import TextWindows

_JOINED = "the runtime joins it with a layer that is excluded"


def candidates(model: nn.Module) -> dict[str, Tensor]:
    """The weight of each layer that may be compressed, as [outputs, inputs]. The others are noted as skipped."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Embedding)}
    recipe_of(model)["layers"] = {name: {"exposed": False} for name in layers}
    for name in (name for name, layer in layers.items() if getattr(layer, "left_alone", False)):
        note_skipped(model, name, "all", OUTSIDE)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and name.removesuffix(".weight") not in layers:
            note_skipped(model, name, "all", "it is not the weight of a linear layer")
    return {name: turned(layer, layer.weight) for name, layer in layers.items() if not hasattr(layer, "left_alone")}


def chosen(model: nn.Module, settings: Mapping[str, Any], method: str) -> dict[str, Tensor]:
    weights, excluded = candidates(model), matching(model, settings["exclude"], f"{method}.exclude")
    for name in (name for name in weights if name in excluded):
        note_skipped(model, name, method, EXCLUDED)
    if not weights.keys() - excluded:
        raise nothing_to_do(model, method)
    return {name: weight for name, weight in weights.items() if name not in excluded}


def _prunings(config: Config, model: nn.Module) -> dict[str, Pruning]:
    settings = config["prune"]
    rule, solver = rule_for(settings.get("score", "magnitude")), config["blocks"]["solver"]
    for name in (name for name in ("gradient", "fisher", "flow", "movement") if rule and rule.takes(name)):
        raise ParingError(f"{rule} needs the {name} of the whole model, and not of a block; set trainer.max_epochs")

    def score(name: str, weight: Tensor, rms: Tensor | None) -> Tensor:
        assert rule is not None
        rms = torch.ones_like(weight[:1]) if rms is None else rms
        return positive(
            answer_of(rule, weight.clone(), name, model.get_submodule(name), 0, config["seed"], input_rms=rms).float()
        )

    pattern = settings.get("n", 2), settings.get("m", 4), settings.get("mask_algo", "mask_1d")
    if solver == "sparsegpt" and settings["kind"] == "obs" and pattern[2] != "mask_1d":
        raise ParingError("blocks.solver=sparsegpt needs prune.mask_algo=mask_1d")
    usual = Pruning(
        settings.get("sparsity"), *pattern, solver if settings["kind"] == "obs" else None, settings.get("iterations", 0)
    )
    return {
        name: replace(usual, score=partial(score, name) if rule else None) for name in chosen(model, settings, "prune")
    }


def _own_bits(model: nn.Module, settings: Mapping[str, Any], tied: str | bool) -> dict[str, int]:
    given = {glob: own["weight_bits"] for glob, own in (settings["overrides"] or {}).items() if "weight_bits" in own}
    able = set(weights := candidates(model)) | (
        {tied} if any(isinstance(model.get_submodule(n), nn.Embedding) for n in weights) else set()
    )
    for glob in (glob for glob in given if not matching(model, [glob], "quant.overrides") & able):
        raise ParingError(f"quant.overrides: {glob!r} lies outside the blocks, so name it in blocks.also too")
    return per_layer(model, given, "quant.overrides")


def _formats(config: Config, target: LanguageTarget, work: Work) -> dict[str, Sequence[Format]]:
    """Return the formats that each layer may get, of which the last is the one without a budget.

    Layers that the runtime joins are excluded together, and take the widest of their own widths.
    """
    stack, settings = target.stack, config["quant"]
    model, (embedding, head) = stack.model, stack.ends
    weights, own = candidates(model), _own_bits(model, settings, stack.is_tied and head)
    excluded = matching(model, settings["exclude"], "quant.exclude")
    if stack.is_tied:
        excluded |= {embedding} if head in excluded else set()
        own = {embedding: own[head], **own} if head in own else own
    formats: dict[str, Sequence[Format]] = {}
    for names in target.together(
        [name for name, weight in weights.items() if len(weight) > 1 and _is_kept(stack, work, name)]
    ):
        if excluded.intersection(names):
            for name in names:
                note_skipped(model, name, "quant", EXCLUDED if name in excluded else _JOINED)
            continue
        bits = max(int(own.get(name) or settings["weight_bits"]) for name in names) if own.keys() & set(names) else None
        pruned = any(name in work.prunings or not work.kept(name, weights[name], pruned=False).all() for name in names)
        pruned |= "prune" in work.callbacks and names[0].startswith(f"{stack.path}.")
        for name in names:
            if options := target.formats_for(name, weights[name].shape[1], bits, pruned=pruned):
                formats[name] = options if bits is None else options[-1:]
    if not formats:
        raise nothing_to_do(model, "quant")
    return formats


def _is_kept(stack: Stack, work: Work, name: str) -> bool:
    return not name.startswith(tuple(f"{stack.path}.{index}." for index in work.removed))


def _removed(settings: Mapping[str, Any], stack: Stack, windows: Tensor, context: Context) -> list[int]:
    """Choose the blocks whose loss changes the predictions least. The first block stays, since much rests on it."""
    if "plan_blocks" not in context.findings:
        sizes = {index: float(macs_of(block)) for index, block in enumerate(stack.blocks)}
        total = macs_of(stack.model)
        names = [f"{stack.path}.{index}" for index in sizes]
        for glob in (glob for glob in settings["exclude"] if not fnmatch.filter(names, glob)):
            raise ParingError(f"shrink.exclude: {glob!r} matches no block. The blocks are: {name_some(names)}")
        free = [i for i in sizes if i and not any(fnmatch.fnmatchcase(names[i], glob) for glob in settings["exclude"])]
        savings = {index: 1.0 if settings["count"] else sizes[index] / total for index in free}
        if (wanted := settings["count"] or 1 - settings["macs"]) > sum(savings.values()):
            raise ParingError(f"shrink=blocks cannot remove so much: only {len(free)} of the blocks may go")
        found = least_harmful(savings, SkippedBlocks(stack, windows, context.scratch), wanted)
        context.report("plan_blocks", {"unit": "divergence", "layers": {names[i]: kl for i, kl in found.items()}})
    return sorted(int(name.rpartition(".")[2]) for name in context.findings["plan_blocks"]["layers"])


def work_for(config: Config, target: LanguageTarget, data: TextWindows, context: Context) -> Work:
    blocks, prune, quant, stack = config["blocks"], config["prune"], config["quant"], target.stack
    work = Work(keep_zeros=config["keep_zeros"])
    full = FitSettings(
        blocks["aim"] == "dense", blocks["drift"], sample_damping=blocks["damping"], epochs=blocks["epochs"]
    )
    candidates(stack.model)
    work.callbacks = {group: BlockCallback(config, group, stack, context) for group in through_callbacks(config)}
    if config["shrink"]["kind"] == "blocks":
        windows = data.windows["val"][: config["sensitivity"]["samples"]]
        work.removed, work.refits_gaps = _removed(config["shrink"], stack, windows, context), config["shrink"]["refit"]
    if prune["kind"] != "none" and "prune" not in work.callbacks:
        inner = f"{stack.path}." if config["target"] != "cpu" else ""
        work.prunings = {n: p for n, p in _prunings(config, stack.model).items() if n.startswith(inner)}
        solved = prune["kind"] == "obs" and blocks["solver"] == "admm"
        work.pruning_fit = replace(full if solved else FitSettings(), damping=prune.get("damping", 0.01))
    if quant["kind"] != "none" and "quant" not in work.callbacks:
        options = _formats(config, target, work)
        forms = {name: formats[-1] for name, formats in options.items()}
        if quant["size_budget"]:
            windows = data.calibration_windows(config["seed"], config["calibration"]["samples"])
            forms = formats_within(quant["size_budget"], target, options, work, windows, blocks["damping"], context)
        searched = quant["calibration"] in ("mse", "relative")
        rule: Any = "sequential" if quant["rounding"] == "auto" else quant["rounding"]
        work.roundings = {name: Rounding(form, rule, searched) for name, form in forms.items()}
        work.rounding_fit = full if rule == "sequential" else FitSettings()
    return work
