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
        "mixed": False,
        "max_divergence": None,
    },
    "model": {"head": "new"},
}
"""What the configs of format 1's first release meant by the keys whose defaults are others now."""
LATER_DEFAULTS: dict[str, dict[str, Any]] = {
    "shrink": {"score": "taylor"},
    "distill": {"precision": "float"},
    "quant": {"smoothing": False, "rounding": "sequential", "mixed": False, "max_divergence": None},
    "data": {"flip": True, "start_token": False},
}
"""The same for the releases after it, whose configs name a target."""

_PICKLED_MODULES = {
    **{
        f"callbacks.{name}": "paring"
        for name in ("distillation", "ema", "normalization", "pruning", "quantization", "sensitive", "structured")
    },
    "trees": "paring.graph.trees",
    "layers.rewiring": "paring.layers.rewired",
    "quantization": "paring.layers.quantizers",
    "quantization.quantizers": "paring.layers.quantizers.tensors",
    "quantization.blocks": "paring.layers.quantizers.groups",
    "quantization.gates": "paring.layers.quantizers.gates",
}
"""Each module that a pickled model or callback may name, and the module that has its classes now."""
_PICKLED_OPTIONS = {
    "delay": "freeze_bn_delay",
    "frequency": "mini_batch_pruning_frequency",
    "initial": "initial_sparsity",
}


def _moved_class(home: str, name: str) -> Any:
    if not name[0].isupper():
        raise AttributeError(f"{name!r} is not a class that a pickle of an earlier release names")
    return getattr(importlib.import_module(home), name)


def register_pickled_modules() -> None:
    """Let a pickle of an earlier release find its classes, in modules that no longer exist."""
    for name, home in _PICKLED_MODULES.items():
        module = sys.modules[f"paring.{name}"] = ModuleType(f"paring.{name}")
        vars(module)["__getattr__"] = partial(_moved_class, home)


def pickled_options(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a callback that the first release pickled, by today's names and among other attributes."""
    parts = [state, *(state.get(name, {}) for name in ("selection", "solver", "options"))]
    known = {_PICKLED_OPTIONS.get(key, key): value for part in parts for key, value in part.items()}
    known |= dict(zip(("start_epoch", "end_epoch"), state.get("window", ()), strict=False))
    return known | {"teacher": state.get("source"), "acc_loss_threshold": state.get("threshold")}


def add_cause_of_stop(trial: dict[str, Any]) -> None:
    """A search of format 1 may tell why a trial was stopped only by its other fields."""
    if trial["status"] == "stopped":
        hopeless = trial.get("reason", "").startswith("it was far below")
        trial.setdefault("stopped", "slow" if "steps" in trial else "hopeless" if hopeless else "late")
