"""From a config to the compression callbacks."""

from collections.abc import Callable

from torch import nn

from paring.callbacks.base import CompressionCallback
from paring.callbacks.normalization import BNFolding, BNReestimation
from paring.callbacks.pruning import ASP, SRSTE, GradualPruning, MagnitudePruning, SecondOrderPruning
from paring.callbacks.quantization import LSQ, PTQ, QAT
from paring.config.validation import Config
from paring.methods.channels.callback import ChannelPruning
from paring.methods.ema.callback import EMA
from paring.methods.kd.callback import Distillation
from paring.methods.sensitive.callback import SensitivePruning

_CALLBACKS: dict[str, Callable[..., CompressionCallback]] = {
    "asp": ASP,
    "magnitude": MagnitudePruning,
    "gradual": GradualPruning,
    "sensitive": SensitivePruning,
    "srste": SRSTE,
    "obs": SecondOrderPruning,
    "channel": ChannelPruning,
    "qat": QAT,
    "lsq": LSQ,
    "ptq": PTQ,
    "ema": EMA,
    "kd": Distillation,
}


def build_methods(config: Config, teacher: nn.Module | None = None) -> list[CompressionCallback]:
    """`teacher` is needed for training only."""
    methods = []
    for group in ("prune", "quant", "ema", "distill"):
        options = dict(config[group])
        if (kind := options.pop("kind")) == "none":
            continue
        if (ratios := options.pop("ratios", None)) is not None:
            options["sparsity"] = ratios
        if "sensitivities" in options or "size_budget" in options:
            options["validation_samples"] = config["sensitivity"]["samples"]
        if options.get("teacher", "ema") != "ema":
            options["teacher"] = "dense" if teacher is None else teacher
        methods.append(_CALLBACKS[kind](**options))

    fold, bn, pruned = config["fold"], config["bn"]["kind"], config["prune"]["kind"] != "none"
    if fold["kind"] in ("fast", "exact") or (fold["kind"] == "auto" and config["quant"]["kind"] != "none"):
        mode = "exact" if fold["kind"] == "exact" else "fast"
        methods.append(BNFolding(mode, freeze_bn_delay=fold["freeze_bn_delay"], pairs=fold["pairs"]))
    if bn == "reestimate" or (bn == "auto" and pruned):
        methods.append(BNReestimation(after_pruning=pruned, at_end=bn == "reestimate"))
    return methods
