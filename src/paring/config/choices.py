"""The defaults that follow from other choices. They never replace a value that the user has set."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from paring.config import language
from paring.config.defaults import defaults_of

_GPU_BATCH = 64  # for batches of the user's own
_DETECTORS = re.compile(r"(?i)^(ssd|retinanet|fcos|fasterrcnn)|detr|yolos")
_WIDTHS = ("quant.weight_bits", "quant.activation_bits", "quant.size_budget")
_FROM_PTQ = {
    "quant.weight_quantize_type": "fixed",
    "quant.activation_quantize_type": "fixed",
    "quant.calibration": "relative",
    "optim.lr": 1e-5,
}
"""Without labels, the calibrated model is near its goal already, and training at the usual rate leads away from it."""


def only_rounds(config: Mapping[str, Any]) -> bool:
    """Return whether quantization-aware training is all that changes the model."""
    kinds = [
        isinstance(section := config.get(g), dict) and section.get("kind")
        for g in ("resize", "shrink", "prune", "quant")
    ]
    return kinds == ["none", "none", "none", "qat"]


def _wanted(values: dict[str, Any]) -> dict[str, Any]:
    def value(path: str) -> Any:
        group, key = path.split(".")
        return values[group].get(key) if isinstance(values.get(group), dict) else None

    wanted: dict[str, Any] = {}
    if value("data.kind") == "text" or value("task.kind") == "causal_lm":
        wanted |= language.defaults_for(values)
    if values.get("target") == "cuda":
        wanted |= {"quant.weight_bits": 8, "quant.activation_bits": 8}
        wanted["export.latency_batch"] = value("data.batch_size") if value("data.kind") != "custom" else _GPU_BATCH
    named = value("task.kind") == "auto" and _DETECTORS.search(str(value("model.name")))
    if (named or value("task.kind") == "detection") and value("data.kind") == "folder":
        wanted |= {"data.batch_size": 8, "calibration.samples": 256}  # its images are large
    if value("quant.format") == "fp8":
        wanted["quant.weight_bits"] = 8
    if value("quant.format") == "fp8" and value("quant.kind") == "qat":
        wanted["quant.weight_quantize_type"] = "abs_max"  # the dense FP8 kernel is fastest with one scale
    if value("model.kind") == "hf" and value("model.pretrained") and value("optim.kind") == "adamw":
        wanted["optim.lr"] = 3e-5  # a pretrained transformer forgets at the usual rate
    bare = value("task.kind") == "auto" and value("data.kind") == "table" and value("data.label") is None
    if (bare or value("task.kind") in ("fidelity", "embedding")) and only_rounds(values):
        wanted |= _FROM_PTQ
    comes_trained = value("model.pretrained") or value("model.kind") == "custom"
    if value("model.kind") == "given" or (value("task.kind") in ("fidelity", "embedding") and comes_trained):
        wanted["baseline.epochs"] = 0
    if value("model.kind") != "custom" and value("model.head") == "keep":
        wanted["baseline.epochs"] = 0
    return wanted


def give_defaults(values: dict[str, Any], typed: Collection[str]) -> None:
    """Change a composed config in place. `typed` has the keys that are set on the command line or in a file."""
    baseline: dict[str, Any] = values["baseline"] if isinstance(values.get("baseline"), dict) else {}
    model: dict[str, Any] = values["model"] if isinstance(values.get("model"), dict) else {}
    if baseline.get("epochs", 0) is None:
        baseline["epochs"], typed = defaults_of("config")["baseline"]["epochs"], set(typed) - {"baseline.epochs"}
    fixes_widths = any(key in typed for key in _WIDTHS)
    for path, wanted in (_wanted(values) | ({"quant.mixed": False} if fixes_widths else {})).items():
        group, key = path.split(".")
        if isinstance(section := values.get(group), dict) and key in section and path not in typed:
            section[key] = wanted
    # A baseline that the user has asked for is trained, and by default it gets a new head.
    if (
        "baseline.epochs" in typed
        and baseline.get("epochs")
        and model.get("kind") != "custom"
        and model.get("head") == "auto"
    ):
        model["head"] = "new"
