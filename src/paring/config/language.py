"""What a language model changes in a config: some defaults, and what cannot work."""

from typing import Any

from paring.config.schema import Config, choice_in
from paring.errors import ParingError

_ONE_SHOT = {
    "shrink": ("none", "blocks"),
    "prune": ("none", "magnitude", "asp", "obs", "custom"),
    "quant": ("none", "ptq", "custom"),
    "fold": ("none", "auto"),
    "bn": ("none", "auto", "reestimate"),
    "ema": ("none",),
    "distill": ("none",),
}
"""The choices that do not train by default."""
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
    """Return whether the result is a folder for transformers."""
    return is_language(config) and config["target"] == "cpu"


def movable_keys(config: Config) -> tuple[str, ...]:
    """The paths of the data, which its fingerprint checks wherever it lies."""
    return ("data.train", "data.val", "data.test") if is_language(config) else ("data.root",)


def _is_wide(quant: dict[str, Any]) -> bool:
    bits = quant.get("weight_bits")
    bits = {"int": bits, "fp8": 8, "q8_0": 8}.get(str(quant.get("format", "int")).lower())
    return isinstance(bits, int) and bits >= 7 and not (quant.get("size_budget") or quant.get("overrides"))


def defaults_for(values: dict[str, Any]) -> dict[str, Any]:
    """By key, for a composed config that has not been checked yet."""
    if not all(isinstance(values.get(name), dict) for name in ("trainer", *_ONE_SHOT)):
        return {}
    wanted = dict(_DEFAULTS) | ({"search.goal": "size"} if values.get("target") == "cpu" else {})
    if str(values["quant"].get("format")).lower() == "fp8":
        wanted["quant.activation_bits"] = 8
    if values["quant"].get("rounding") in ("nearest", "gptq"):
        wanted["quant.calibration"] = "minmax"
    if values["prune"].get("kind") == "none" and _is_wide(values["quant"]):
        wanted["blocks.epochs"] = 0  # tuning would move the steps by more than they are wrong
    trainer, single = values["trainer"], all(values[group].get("kind") in _ONE_SHOT[group] for group in _ONE_SHOT)
    if single and trainer.get("max_epochs") is None and trainer.get("max_steps", -1) == -1:
        trainer["max_epochs"] = 0
    return wanted


def require_fit(config: Config) -> None:
    quant, prune, gguf = config["quant"], config["prune"], config["target"] == "llamacpp"
    widths, whole = [quant, *(quant.get("overrides") or {}).values()], needs_whole_model(config)
    other = whole or ("quant" in through_callbacks(config) and f"quant={quant['kind']} with these options")
    rounds_inputs = config["target"] != "cuda" and any(entry.get("activation_bits") for entry in widths)
    grouped = quant.get("group_size") or not quant.get("symmetric", True)
    refused = {
        "data=text needs a language model: model=hf model.name=...": config["model"]["kind"] not in ("hf", "given"),
        "data=text goes with task=causal_lm only": config["task"]["kind"] not in ("auto", "causal_lm"),
        "transformers loads a language model at its own sizes, so of the cuts only shrink=blocks can act on one": (
            config["shrink"]["kind"] not in _ONE_SHOT["shrink"]
            or config["resize"]["kind"] != "none"
            or prune["kind"] == "channel"
        ),
        "llama.cpp rounds activations by itself; leave quant.activation_bits out": gguf and rounds_inputs,
        "a GGML type has its own groups; choose quant.format, and leave quant.group_size and quant.symmetric out": gguf
        and grouped,
        "a language model's activations stay float, but for quant=ptq with 8 bits for weights and activations alike, "
        "and one symmetric scale for each output": (
            rounds_inputs or (ships_as_folder(config) and quant.get("format") == "fp8")
        )
        and (
            other
            or grouped
            or quant.get("size_budget")
            or not rounds_inputs
            or any(entry.get(key, 8) != 8 for entry in widths for key in ("weight_bits", "activation_bits"))
        ),
        "a language model's weights take from 2 to 8 bits; see quant.weight_bits": any(
            entry.get("weight_bits", 8) > 8 for entry in widths
        ),
        "a language model ships for target=cpu, as a folder for transformers, or for llamacpp or cuda": config["target"]
        not in ("cpu", "cuda", "llamacpp"),
        "prune=obs prunes a language model one block at a time; set prune.scope=uniform": (
            prune["kind"] == "obs" and prune["sparsity"] is not None and prune["scope"] == "global"
        ),
        "a language model is compressed in one shot on one device; leave trainer.devices out": (
            config["trainer"]["devices"] != 1 and not isinstance(config["trainer"]["devices"], list)
        )
        and not config["trainer"]["max_epochs"],
        "calibration.views is for images, which are augmented": config["calibration"]["views"] > 1,
        f"target=llamacpp is written in one shot, so it cannot take {other}. Run that with target=cpu and quant=none, "
        "and give its model/ as model.name here": gguf and other,
        f"quant.size_budget is planned in one shot only, and {other} is not": quant.get("size_budget") and other,
        "prune=sensitive cannot scan a language model; use paring sensitivity, and prune.ratios": prune["kind"]
        == "sensitive",
        f"shrink=blocks acts on a language model in one shot, and {whole} does not": config["shrink"]["kind"]
        == "blocks"
        and whole,
        f"task.metric=divergence is for a run in one shot, and {whole} is not": config["task"].get("metric")
        == "divergence"
        and whole,
        f"{whole} needs text of your own, as data.train": config["data"].get("train", "") is None
        and config["trainer"]["max_epochs"],
    }
    for message in (message for message, applies in refused.items() if applies):
        raise ParingError(message)


def through_callbacks(config: Config) -> list[str]:
    """Return the groups whose method acts on each block through its callback, since the block solver lacks it."""
    prune, quant = config["prune"], config["quant"]
    special = any(prune.get(key) for key in ("ratios", "threshold", "permute", "refit", "layer_types"))
    own = {
        "prune": prune["kind"] in ("none", "magnitude", "asp", "obs")
        and not special
        and prune.get("block", [1, 1]) == [1, 1],
        "quant": quant["kind"] in ("none", "ptq") and not quant.get("quantizable_layer_type"),
    }
    return [group for group, solved in own.items() if not solved]


def needs_whole_model(config: Config) -> str | None:
    """Return the setting, if any, that keeps a run from going block by block."""
    prune, others = config["prune"], ("fold", "bn", "ema", "distill")
    causes = {
        "target=cuda": config["target"] == "cuda",
        "training": config["trainer"]["max_epochs"] or config["baseline"]["epochs"],
        **{f"{g}={choice_in(config, g)['kind']}": choice_in(config, g)["kind"] not in _ONE_SHOT[g] for g in others},
        **{key: config.get(key) for key in ("weights", "start")},
        "prune.scope=global": prune.get("scope") == "global" and prune.get("sparsity") is not None,
        "blocks.also": config["blocks"]["also"] and through_callbacks(config),
    }
    return next((cause for cause, applies in causes.items() if applies), None)
