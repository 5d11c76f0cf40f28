"""From a config to what is done to each layer of a language model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.blockwise.block_fit import FitSettings, Work
from paring.calibration.blockwise.layer_fits import Pruning, Rounding
from paring.callbacks.context import Context
from paring.config.schema import Config
from paring.errors import ParingError
from paring.formats.groups import Format
from paring.graph.blocks import Stack
from paring.graph.weights import turned
from paring.layers.coverage import EXCLUDED, OUTSIDE
from paring.layers.recipe import note_skipped, recipe_of
from paring.layers.scores import answer_of, positive, rule_for
from paring.layers.selection import matching, nothing_to_do, per_layer
from paring.run.language.widths import widths_for


def candidates(model: nn.Module) -> dict[str, Tensor]:
    """The weight of each layer that may be compressed, as [outputs, inputs]. The others are noted as skipped."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Embedding)}
    recipe_of(model)["layers"] = {name: {"exposed": False} for name in layers}
    for name in (name for name, layer in layers.items() if hasattr(layer, "left_alone")):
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


def format_for(name: str, inputs: int, bits: int, settings: Mapping[str, Any], dtype: torch.dtype) -> Format:
    size = settings["group_size"] if (settings["group_size"] or inputs) < inputs else None
    if size and inputs % size:
        fitting = max(smaller for smaller in range(1, size) if inputs % smaller == 0 and smaller.bit_count() == 1)
        raise ParingError(f"quant.group_size={size} does not divide the {inputs:,} inputs of {name}; try {fitting}")
    return Format(bits, size, settings["symmetric"], dtype)


def _prunings(config: Config, model: nn.Module) -> dict[str, Pruning]:
    settings = config["prune"]
    rule, solver = rule_for(settings.get("score", "magnitude")), config["blocks"]["solver"]

    def score(name: str, weight: Tensor, rms: Tensor | None) -> Tensor:
        assert rule is not None
        rms = torch.ones_like(weight[:1]) if rms is None else rms
        return positive(answer_of(rule, weight.clone(), name, model.get_submodule(name), 0, input_rms=rms).float())

    pattern = settings.get("n", 2), settings.get("m", 4), settings.get("mask_algo", "mask_1d")
    if solver == "sparsegpt" and settings["kind"] == "obs" and pattern[2] != "mask_1d":
        raise ParingError("blocks.solver=sparsegpt needs prune.mask_algo=mask_1d")
    usual = Pruning(
        settings.get("sparsity"), *pattern, solver if settings["kind"] == "obs" else None, settings.get("iterations", 0)
    )
    return {
        name: replace(usual, score=partial(score, name) if rule else None) for name in chosen(model, settings, "prune")
    }


def _own_bits(model: nn.Module, settings: Mapping[str, Any]) -> dict[str, int]:
    given = {glob: own["weight_bits"] for glob, own in (settings["overrides"] or {}).items() if "weight_bits" in own}
    for glob in (glob for glob in given if not matching(model, [glob], "quant.overrides") & candidates(model).keys()):
        raise ParingError(f"quant.overrides: {glob!r} lies outside the blocks, so name it in blocks.also too")
    return per_layer(model, given, "quant.overrides")


def _roundings(config: Config, model: nn.Module, dtype: torch.dtype) -> dict[str, Rounding]:
    settings = config["quant"]
    weights, own = chosen(model, settings, "quant"), _own_bits(model, settings)
    return {
        name: Rounding(
            format_for(name, weight.shape[1], own.get(name) or settings["weight_bits"], settings, dtype),
            settings["rounding"],
            searched=settings["calibration"] in ("mse", "relative"),
        )
        for name, weight in weights.items()
    }


def work_for(config: Config, stack: Stack, validation: Tensor, context: Context) -> Work:
    blocks, prune, quant = config["blocks"], config["prune"], config["quant"]
    work = Work(keep_zeros=config["keep_zeros"])
    full = FitSettings(
        blocks["aim"] == "dense", blocks["drift"], sample_damping=blocks["damping"], epochs=blocks["epochs"]
    )
    candidates(stack.model)
    if prune["kind"] != "none":
        work.prunings = _prunings(config, stack.model)
        solved = prune["kind"] == "obs" and blocks["solver"] == "admm"
        work.pruning_fit = replace(full if solved else FitSettings(), damping=prune.get("damping", 0.01))
    if quant["kind"] != "none":
        work.roundings = _roundings(config, stack.model, stack.dtype)
        work.rounding_fit = full if quant["rounding"] == "sequential" else FitSettings()
    if budget := quant.get("size_budget"):
        windows, forms = validation[: config["sensitivity"]["samples"]], {n: r.form for n, r in work.roundings.items()}
        for name, bits in widths_for(budget, stack, forms, _own_bits(stack.model, quant), windows, context).items():
            work.roundings[name] = replace(work.roundings[name], form=replace(forms[name], bits=bits))
    return work
