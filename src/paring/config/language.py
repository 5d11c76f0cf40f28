"""What a language model changes in a config: some defaults, and what cannot work."""

from typing import Any

from paring.config.schema import Config, choice_in
from paring.errors import ParingError

_ONE_SHOT = {
    "prune": ("none", "magnitude", "asp", "obs"),
    "quant": ("none", "ptq"),
    "fold": ("none", "auto"),
    "bn": ("none", "auto", "reestimate"),
    "ema": ("none",),
    "distill": ("none",),
}
_DEFAULTS: dict[str, Any] = {
    "baseline.epochs": 0,
    "calibration.samples": 128,
    "sensitivity.samples": 2,
    "prune.scope": "uniform",
    "prune.permute": False,
    "prune.refit": False,
    "prune.iterations": 20,
    "quant.weight_bits": 8,
    "quant.activation_bits": None,
}


def is_language(config: Config) -> bool:
    return config["data"]["kind"] == "text" or (config["data"]["kind"], config["task"]["kind"]) == (
        "given",
        "causal_lm",
    )


def ships_as_folder(config: Config) -> bool:
    """Whether the result is a folder for transformers, and not a target's file."""
    return is_language(config) and config["target"] == "cpu"


def movable_keys(config: Config) -> tuple[str, ...]:
    """The paths of the data, which its fingerprint checks wherever it lies."""
    return ("data.train", "data.val", "data.test") if is_language(config) else ("data.root",)


def _is_wide(quant: dict[str, Any]) -> bool:
    bits = quant.get("weight_bits")
    return isinstance(bits, int) and bits >= 7 and not (quant.get("size_budget") or quant.get("overrides"))


def defaults_for(values: dict[str, Any]) -> dict[str, Any]:
    """By key, for a composed config that has not been checked yet."""
    if not all(isinstance(values.get(name), dict) for name in ("trainer", *_ONE_SHOT)):
        return {}
    wanted = dict(_DEFAULTS)
    if values["quant"].get("rounding") in ("nearest", "gptq"):
        wanted["quant.calibration"] = "minmax"
    if values["prune"].get("kind") == "none" and _is_wide(values["quant"]):
        wanted["blocks.epochs"] = 0  # tuning would move the steps by more than they are wrong
    trainer, single = values["trainer"], all(values[group].get("kind") in _ONE_SHOT[group] for group in _ONE_SHOT)
    if single and trainer.get("max_epochs") is None and trainer.get("max_steps", -1) == -1:
        trainer["max_epochs"] = 0
    return wanted


def require_fit(config: Config) -> None:
    quant, prune = config["quant"], config["prune"]
    widths = [quant, *(quant.get("overrides") or {}).values()]
    refused = {
        "data=text needs a language model: model=hf model.name=...": config["model"]["kind"] not in ("hf", "given"),
        "data=text goes with task=causal_lm only": config["task"]["kind"] not in ("auto", "causal_lm"),
        "transformers loads a language model at its own sizes, so shrink, resize and prune=channel cannot act on one": (
            any(choice_in(config, group)["kind"] != "none" for group in ("shrink", "resize"))
            or prune["kind"] == "channel"
        ),
        "a language model's activations stay float; set quant.activation_bits=null, or target=cuda": (
            ships_as_folder(config) and any(entry.get("activation_bits") for entry in widths)
        ),
        "a language model's weights take from 2 to 8 bits; see quant.weight_bits": any(
            entry.get("weight_bits", 8) > 8 for entry in widths
        ),
        "a language model ships as a folder for transformers, or for target=cuda": config["target"]
        not in ("cpu", "cuda"),
        "prune=obs prunes a language model one block at a time; set prune.scope=uniform": (
            prune["kind"] == "obs" and prune["sparsity"] is not None and prune["scope"] == "global"
        ),
        "a language model is compressed in one shot on one device; leave trainer.devices out": (
            config["trainer"]["devices"] != 1 and not isinstance(config["trainer"]["devices"], list)
        )
        and not config["trainer"]["max_epochs"],
        "calibration.views is for images, which are augmented": config["calibration"]["views"] > 1,
    }
    for message in (message for message, applies in refused.items() if applies):
        raise ParingError(message)
    if (quant.get("size_budget") or prune["kind"] == "sensitive") and (cause := needs_whole_model(config)):
        raise ParingError(f"a language model is scanned for quant.size_budget in one shot only, and {cause} is not")


def needs_whole_model(config: Config) -> str | None:
    """The setting, if any, that keeps a run from going block by block."""
    prune, quant = config["prune"], config["quant"]
    causes = {
        **{f"{g}={choice_in(config, g)['kind']}": choice_in(config, g)["kind"] not in _ONE_SHOT[g] for g in _ONE_SHOT},
        "target=cuda": not ships_as_folder(config),
        "training": config["trainer"]["max_epochs"] or config["baseline"]["epochs"],
        **{key: config.get(key) for key in ("weights", "start")},
        **{f"prune.{key}": prune.get(key) for key in ("ratios", "threshold", "permute", "refit", "layer_types")},
        "prune.block": prune.get("block", [1, 1]) != [1, 1],
        "prune.scope=global": prune.get("scope") == "global" and prune["sparsity"] is not None,
        "quant.quantizable_layer_type": quant.get("quantizable_layer_type"),
    }
    return next((cause for cause, applies in causes.items() if applies), None)
