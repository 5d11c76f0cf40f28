"""A language model's defaults, and the settings that it cannot follow. Nothing here loads torch.

A language model is normally compressed "in one shot": block by block, and without training. `whole_model_cause` and
`one_shot_obstacle` return the setting that rules this out, or None.

A section's `kind` is its choice: `prune=obs` makes `config.prune.kind` "obs". The kind "given" means that the model or
the data was passed from Python.
"""

from paring.config.effects import SOLVER_KEYS
from paring.config.plugins import bit_width_sections, groups_without_block_solver, one_shot_obstacle, whole_model_cause
from paring.config.schema import Config, PluginConfig
from paring.errors import ParingError
from paring.plugins.needs import IdleKeys
from paring.system.files import PlainData

_DEFAULTS: PlainData = {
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
_ACTIVATION_KEYS = (
    "quant.activation_grid",
    "quant.placement",
    "quant.smoothing",
    "quant.percentile",
    "quant.float_layers",
    "quant.mixed",
    "quant.max_divergence",
)


def _has_wide_weights(quant: PluginConfig) -> bool:
    """Return whether every weight gets at least 7 bits."""
    # A format that is not listed here gives None, and counts as too narrow.
    bits = {"int": quant.weight_bits, "fp8": 8, "q8_0": 8}.get(quant.format or "int")
    return isinstance(bits, int) and bits >= 7 and not (quant.size_budget or quant.overrides)


def defaults_for(config: Config) -> PlainData:
    """Return a language model's defaults, some of which follow from the config's methods."""
    defaults = dict(_DEFAULTS)
    if config.quant.format == "fp8":
        defaults["quant.activation_bits"] = 8
    if config.quant.rounding in ("nearest", "gptq"):
        defaults["quant.calibration"] = "minmax"
    if config.prune.kind == "none" and _has_wide_weights(config.quant):
        defaults["blocks.epochs"] = 0  # with so many bits, tuning would move the scales by more than their error
    return defaults


def _require_one_shot(config: Config) -> None:
    """Refuse a setting that needs the model to be compressed in one shot, if another setting rules that out."""
    if config.quant.size_budget and one_shot_obstacle(config):
        raise ParingError(f"quant.size_budget is planned in one shot only, and {one_shot_obstacle(config)} is not")
    cause = whole_model_cause(config)
    if cause and config.shrink.kind == "blocks":
        raise ParingError(f"shrink=blocks acts on a language model in one shot, and {cause} does not")
    if cause and config.task.metric == "divergence":
        raise ParingError(f"task.metric=divergence is for a run in one shot, and {cause} is not")


def require_workable(config: Config) -> None:
    """Refuse the settings that a language model cannot follow."""
    prune = config.prune
    trainer = config.trainer
    if config.data.kind not in ("text", "given"):
        raise ParingError(f"task=causal_lm does not go with data={config.data.kind}; it takes data=text")
    if config.model.kind not in ("hf", "given"):
        raise ParingError("data=text needs a language model: model=hf model.name=...")
    if any(section.get("weight_bits", 8) > 8 for section in bit_width_sections(config)):
        raise ParingError("a language model's weights take from 2 to 8 bits; see quant.weight_bits")
    if prune.kind == "obs" and prune.sparsity is not None and prune.scope == "global":
        raise ParingError("prune=obs prunes a language model one block at a time; set prune.scope=uniform")
    if not trainer.max_epochs and isinstance(trainer.devices, int) and trainer.devices > 1:
        raise ParingError("a language model is compressed in one shot on one device; leave trainer.devices out")
    if config.calibration.views > 1:
        raise ParingError("calibration.views is for images, which are augmented")
    _require_one_shot(config)
    if trainer.max_epochs and config.data.kind == "text" and config.data.train is None:
        raise ParingError("training needs text of your own, as data.train")


def unused_keys(config: Config) -> IdleKeys:
    """Yield the keys that have no effect in this run, each group with the reason."""
    if cause := whole_model_cause(config):
        yield (*SOLVER_KEYS, "blocks.solver"), f"it is for a run that goes block by block, which {cause} does not"
        return
    if config.quant.calibration == "percentile":
        yield ("quant.calibration",), "percentile is for activations, and a language model's are not calibrated"
    yield _ACTIVATION_KEYS, "a language model's activations stay float, or get their ranges at run time"
    # A method's solver for single blocks does not read these keys. Only its Lightning callback does.
    if "quant" not in groups_without_block_solver(config):
        yield ("quant.bias_correction",), "the run goes block by block"
    if "prune" not in groups_without_block_solver(config):
        yield ("prune.positions", "prune.refit_dense"), "the run goes block by block"
