"""Filling in the defaults that follow from a config's other choices, such as a low rate for a pretrained model.

They never replace a value that the user has set. The keys that the user has set are called `typed`. A section's `kind`
is the option that is chosen for it, as `quant=qat` makes `quant.kind` "qat". The target is the runtime to export for.
"""

from paring.config.defaults import defaults_of
from paring.config.plugins import target_of, task_of
from paring.config.schema import SECTIONS, Config
from paring.config.words import TypedKeys
from paring.plugins.registry import TARGETS
from paring.system.files import PlainData

_BIT_WIDTH_KEYS = {"quant.weight_bits", "quant.activation_bits", "quant.size_budget"}


def is_qat_only(config: Config) -> bool:
    """Return whether quantization-aware training is all that changes the model."""
    return config.quant.kind == "qat" and config.resize.kind == config.shrink.kind == config.prune.kind == "none"


def _implied_defaults(config: Config, typed: TypedKeys) -> PlainData:
    """Return the defaults that follow from the config's choices, by `group.key`. Later rules override earlier ones."""
    model, quant, task = config.model, config.quant, task_of(config)
    defaults = dict(task.defaults(config))
    if config.target in TARGETS:  # an unknown one is reported by the later check
        defaults |= target_of(config).defaults(config)
    if quant.format == "fp8":
        defaults["quant.weight_bits"] = 8
        if quant.kind == "qat":
            defaults["quant.weight_quantize_type"] = "abs_max"  # the dense FP8 kernel is fastest with one scale
    if model.kind == "hf" and model.pretrained and config.optim.kind == "adamw":
        defaults["optim.lr"] = 3e-5  # a pretrained transformer forgets at the usual rate
    # A task "imitates" if the dense model's outputs take the place of labels.
    if task.imitates and is_qat_only(config):
        # The calibrated model is near its goal already, and training at the usual rate leads away from it.
        defaults |= {
            "quant.weight_quantize_type": "fixed",
            "quant.activation_quantize_type": "fixed",
            "quant.calibration": "relative",
            "optim.lr": 1e-5,
        }
    chose_to_imitate = task.imitates and ("task" in typed or "task.kind" in typed)  # and not by `task=auto`
    comes_trained = model.pretrained or model.kind == "custom"
    keeps_head = model.kind != "custom" and model.head == "keep"  # the head is the model's last, classifying layer
    # The baseline is the dense model's own training. A "given" model is one that is passed to `paring.compress`.
    if model.kind == "given" or keeps_head or (chose_to_imitate and comes_trained):
        defaults["baseline.epochs"] = 0
    if _BIT_WIDTH_KEYS.intersection(typed):
        defaults["quant.mixed"] = False  # the user has chosen the bits, so they are not chosen layer by layer
    return defaults


def with_defaults(values: PlainData, typed: TypedKeys) -> Config:
    """Return a composed config with the defaults that follow from its choices.

    `typed` are the keys that the user has set, which keep their values.

    The config is not checked yet. If one of its sections is not a mapping, it is returned unchanged, and the later
    check reports that mistake.
    """
    config = Config(values)
    if not all(isinstance(config.get(name), dict) for name in SECTIONS):
        return config
    # `baseline.epochs=null` counts as not set, even if the user has typed it.
    if "epochs" in config.baseline and config.baseline["epochs"] is None:
        config.baseline.epochs = defaults_of("config")["baseline"]["epochs"]
        typed = set(typed) - {"baseline.epochs"}
    for path, default in _implied_defaults(config, typed).items():
        group, key = path.split(".")
        if key in config[group] and path not in typed:
            config[group][key] = default
    # A baseline that the user has asked for is trained, and by default it gets a new head.
    asked_for_baseline = "baseline.epochs" in typed and config.baseline.epochs
    if asked_for_baseline and config.model.kind != "custom" and config.model.head == "auto":
        config.model.head = "new"
    return config
