"""What files of earlier releases need in order to open: their defaults, and the classes that their pickles name."""

import importlib
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

FIRST_DEFAULTS: dict[str, dict[str, Any]] = {
    "quant": {
        "weight_bits": 8,
        "placement": "tensors",
        "activation_grid": "symmetric",
        "rounding": "gptq",
        "bias_correction": False,
        "calibration": "mse",
        "smoothing": False,
    },
    "model": {"head": "new"},
}
"""What the configs of format 1's first release meant by the keys whose defaults are others now."""
LATER_DEFAULTS: dict[str, dict[str, Any]] = {
    "shrink": {"score": "taylor"},
    "distill": {"precision": "float"},
    "quant": {"smoothing": False},
    "data": {"flip": True, "start_token": False},
}
"""The same for the releases after it, whose configs name a target."""

_PICKLED_MODULES = {
    "callbacks.distillation": ["Distillation"],
    "callbacks.ema": ["EMA"],
    "callbacks.normalization": ["BNFolding", "BNReestimation"],
    "callbacks.pruning": ["MagnitudePruning", "GradualPruning", "ASP", "SecondOrderPruning", "SRSTE"],
    "callbacks.quantization": ["QAT", "LSQ", "PTQ"],
    "callbacks.sensitive": ["SensitivePruning"],
    "callbacks.structured": ["ChannelPruning"],
    "layers.rewiring": ["RewiredForward"],
}
_PICKLED_OPTIONS = {
    "delay": "freeze_bn_delay",
    "frequency": "mini_batch_pruning_frequency",
    "initial": "initial_sparsity",
}


def _moved_class(module: str, name: str) -> Any:
    if name not in _PICKLED_MODULES[module]:
        raise AttributeError(f"module 'paring.{module}' has no attribute {name!r}")
    return getattr(importlib.import_module("paring.layers.rewired" if name == "RewiredForward" else "paring"), name)


def register_pickled_modules() -> None:
    """Let a pickle of the first release find its classes, in modules that no longer exist."""
    for name in _PICKLED_MODULES:
        module = sys.modules[f"paring.{name}"] = ModuleType(f"paring.{name}")
        vars(module)["__getattr__"] = partial(_moved_class, name)


def pickled_options(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a callback that the first release pickled, by today's names and among other attributes."""
    parts = [state, *(state.get(name, {}) for name in ("selection", "solver", "options"))]
    known = {_PICKLED_OPTIONS.get(key, key): value for part in parts for key, value in part.items()}
    known |= dict(zip(("start_epoch", "end_epoch"), state.get("window", ()), strict=False))
    return known | {"teacher": state.get("source"), "acc_loss_threshold": state.get("threshold")}
