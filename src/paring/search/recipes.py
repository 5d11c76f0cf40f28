"""What a search may vary, and the overrides of `paring train` that a choice stands for.

A search first measures the dense model cheaply, which is called its survey. Then it runs trials. Each trial is a run of
`paring train` that follows one `Recipe`. `Recipe(scale=0.75, bits=8)`, for example, becomes overrides such as
`resize=input resize.scale=0.75 quant=ptq`. A group is a section of the config, such as `quant`, and its kind is the
method that is chosen there, such as `ptq`.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from paring.config.defaults import defaults_of
from paring.config.schema import Config
from paring.config.words import key_of
from paring.plugins.method import GROUPS
from paring.plugins.registry import METHODS
from paring.records.searches import Trial
from paring.reports.labels import short_label
from paring.system.files import PlainData

ENDS = ("@first", "@last")
"""The first and the last layer, which a search neither makes sparse nor rounds to under 7 bits.

They have few weights, and those matter most. A new head's weights are also small, so pruning that ranks weights across
layers would remove them all.
"""
SAMPLES = 256
"""How many samples the survey calibrates on, and on how many it scores a model that it has made smaller."""
SHRINK_KEYS = {"latency": "macs", "size": "weights"}  # for each goal, the key of `shrink` that sets the share left
_KINDS_WITHOUT_TRAINING = ("none", "auto", "ptq", "channels")
# These kinds of pruning may run again on the result of an earlier trial.
_REPEATABLE_PRUNING = ("none", "asp", "srste", "magnitude", "gradual", "obs")
_SEARCHABLE_KINDS = {
    "resize": ("input",),
    "shrink": ("channels",),
    "prune": ("gradual", "magnitude"),
    "quant": ("ptq", "qat", "lsq"),
}
"""For each group, the methods whose depth (how much they compress) a search can set, by one of `_DEPTH_KEYS`."""
_DEPTH_KEYS = {
    "resize": ("scale",),
    "shrink": ("macs", "weights", "latency", "sparsity"),
    "prune": ("sparsity", "ratios"),
    "quant": ("weight_bits", "size_budget"),
}


Overrides = dict[str, object]
"""Values by the keys that they override."""


@dataclass(frozen=True)
class Recipe:
    """Holds the settings that one trial tries. Its defaults stand for the dense (uncompressed) model."""

    scale: float = 1.0  # the share of the images' height and width that is left
    channels: float = 1.0
    """What removing channels leaves: a share of the MACs if the goal is latency, and of the weights if it is size."""
    sparsity: float = 0.0
    bits: int | None = None  # of each weight; None means float32
    steps: int = 0  # of training
    lr: float | None = None
    method: str | None = None
    """An extra method, as `group=kind`, that replaces the search's own choice for that group."""
    mix: int = 0
    """For a recipe that Optuna chose, which one it chose: the index among the recipes that were on offer.

    Those are sorted by how much the survey expects them to harm the model, with the least harmful first.
    """
    blocks: int = 0
    """The number of residual blocks that are removed."""
    format: str | None = None  # the value of `quant.format`, such as a GGML type
    size: int | None = None
    """The most bytes that a language model's file may take."""
    parent: int = 0
    """The number of the trial whose result this recipe compresses further, or 0 if it starts from the dense model.

    The other fields always describe the whole way from the dense model, and not only the step from the parent.
    """

    @property
    def shape(self) -> tuple[object, ...]:
        """The settings that say how the model is compressed, without those of its training."""
        return self.scale, self.channels, self.sparsity, self.bits, self.blocks

    def can_follow(self, earlier: "Recipe") -> bool:
        """Return whether one run can turn the result of `earlier` into this recipe.

        A run cannot undo any compression, and it can remove either channels or blocks, but not both.
        """
        is_no_larger = (
            self.scale <= earlier.scale and self.channels <= earlier.channels and self.blocks >= earlier.blocks
        )
        is_no_finer = self.sparsity >= earlier.sparsity and (self.bits or 32) <= (earlier.bits or 32)
        return is_no_larger and is_no_finer and (self.channels == earlier.channels or self.blocks == earlier.blocks)


def fixed_keys(values: PlainData, typed: Collection[str]) -> set[str]:
    """Return the groups and keys that the user has chosen, which a search leaves alone.

    Those are the keys of the overrides that the user has `typed`, and any key whose value differs from its default.
    `values` is the composed config, before validation fills anything in.
    """
    fixed = set(map(key_of, typed))
    default_kinds = {"fold": "auto", "bn": "auto", "optim": "adamw"}  # every other group's is "none"
    section_defaults = {"trainer": defaults_of("trainer/default"), "calibration": defaults_of("config")["calibration"]}
    for group in (*GROUPS, "optim"):
        kind = values[group].get("kind", "custom")
        if kind != default_kinds.get(group, "none"):
            fixed.add(group)
        section_defaults[group] = defaults_of(f"{group}/{kind}")
    for name, defaults in section_defaults.items():
        fixed |= {f"{name}.{key}" for key, value in values[name].items() if value != defaults.get(key)}
    return fixed


def users_methods() -> list[str]:
    """Return the methods that the user has registered, each as `group=kind`."""
    methods = (method for group in METHODS.values() for method in group.values())
    # A method's `home` is the module that defines it.
    return [f"{method.group}={method.kind}" for method in methods if not method.home.startswith("paring.")]


@dataclass
class Space:
    """Knows which settings a search may vary, and turns its recipes into overrides.

    `fixed` holds the groups and keys that the user has set, which do not vary.
    """

    goal: str  # "latency" or "size"
    config: Config
    fixed: set[str]
    facts: PlainData = field(default_factory=dict)
    """What the survey has measured, and the settings that it has chosen for all trials, such as their batch size.

    It is empty before the survey.
    """
    uses_qat: bool = False
    """Whether trials use quantization-aware training, because quantizing without it has lowered the score too much."""

    def varies(self, group: str) -> bool:
        """Return whether the search may choose how deep this group's method goes."""
        if group in self.fixed and self.config[group]["kind"] not in _SEARCHABLE_KINDS[group]:
            return False
        if group == "shrink" and self.config.prune.kind == "channel":  # that method removes channels already
            return False
        return not any(f"{group}.{key}" in self.fixed for key in _DEPTH_KEYS[group])

    @property
    def samples(self) -> int:
        """How many samples a trial calibrates on."""
        return int(self.facts.get("samples", SAMPLES))

    @property
    def sets_length(self) -> bool:
        """Whether the search chooses how long trials train, because the user has not."""
        return not self.fixed & {"trainer.max_epochs", "trainer.max_steps"}

    @property
    def may_skip_training(self) -> bool:
        """Whether a trial may have no training. It may not if the user has set a length, or a method that trains."""
        return self.sets_length and all(self.config[group]["kind"] in _KINDS_WITHOUT_TRAINING for group in GROUPS)

    @property
    def may_continue_trials(self) -> bool:
        """Whether a trial may start from the result of another one.

        It may not if the user has chosen to resize or shrink the model, since each trial would then do that once more.
        """
        keeps_size = all(self.config[group]["kind"] == "none" for group in ("resize", "shrink"))
        return self.sets_length and keeps_size and self.config.prune.kind in _REPEATABLE_PRUNING

    def label(self, recipe: Recipe, config: Config) -> str:
        """Name all that a trial and its ancestors have done to the dense model. `config` is that of the trial's run."""
        partial_configs: list[Any] = []
        if recipe.scale < 1:
            partial_configs.append({"resize": {"kind": "input", "scale": recipe.scale}, "task": config.task})
        if recipe.blocks:
            partial_configs.append({"shrink": {"kind": "blocks", "count": recipe.blocks}})
        if recipe.channels < 1:
            partial_configs.append({"shrink": {"kind": "channels", SHRINK_KEYS[self.goal]: recipe.channels}})
        # The run's own sections name the pruning, the quantization, and the extra method if there is one.
        groups = ["prune", "quant"]
        if recipe.method:
            groups.append(key_of(recipe.method))
        partial_configs.append(config.picked(*groups))
        return " + ".join(label for label in map(short_label, partial_configs) if label != "dense") or "dense"

    def _compression(self, recipe: Recipe, earlier: Recipe, trains: bool) -> dict[str, Overrides]:
        """Return the overrides that compress the result of `earlier` further into `recipe`, by their config group."""
        groups: dict[str, Overrides] = {}
        if recipe.scale < earlier.scale:
            groups["resize"] = {"resize": "input", "resize.scale": recipe.scale}
        share = round(recipe.channels / earlier.channels, 4)  # the share that is left of the earlier model
        if share < 1:
            channel_limits = {"shrink.round_to": self.facts["round_to"], "shrink.max_ratio": self.facts["max_ratio"]}
            groups["shrink"] = {"shrink": "channels", f"shrink.{SHRINK_KEYS[self.goal]}": share, **channel_limits}
            is_augmented = self.config.data.kind not in ("table", "custom", "given")
            if is_augmented and not trains and not self.sets_length:  # the user, not the search, has ruled out training
                groups["shrink"]["calibration.views"] = 2  # calibrate on two augmented views of each image
        if recipe.sparsity:
            groups["prune"] = {
                "prune": "gradual" if trains else "obs",
                "prune.sparsity": recipe.sparsity,
                "prune.exclude": f"[{','.join(ENDS)}]",
            }
        if quantization := self._quantization(recipe, trains):
            groups["quant"] = quantization
        if recipe.blocks > earlier.blocks:
            groups["shrink"] = {"shrink": "blocks", "shrink.count": recipe.blocks - earlier.blocks}
        return groups

    def _quantization(self, recipe: Recipe, trains: bool) -> Overrides:
        """Return the overrides that quantize as the recipe says. `trains` says whether the trial has any training."""
        if recipe.size:
            return {"quant": "ptq", "quant.size_budget": recipe.size}
        if recipe.format:
            return {"quant": "ptq", "quant.format": recipe.format}
        if recipe.bits is None:
            return {}
        if recipe.bits >= 7:  # the width is left at its default, which is 7 bits
            return {"quant": "qat" if trains and self.uses_qat else "ptq"}
        # Below 7 bits, the first and the last layer keep 7; see `ENDS`.
        ends = "{@first:{weight_bits:7},@last:{weight_bits:7}}"
        return {"quant": "lsq" if trains else "ptq", "quant.weight_bits": recipe.bits, "quant.overrides": ends}

    def _distillation(self) -> Overrides:
        """Return the overrides that distil from the dense model: its outputs, and its last feature map if suitable."""
        if not self.facts["features"]:  # the survey has found no feature map that the student should match
            return {"distill": "kd"}
        # SGD's steps grow with the loss, so a large weight on the feature maps would make it diverge.
        weight = 40 if self.config.optim.kind == "adamw" else 1
        return {"distill": "kd", "distill.features": weight}

    def _length(self, steps: int) -> Overrides:
        """Return the overrides for a training of so many steps.

        One of under 3 epochs is set in steps, and a longer one is rounded down to whole epochs. One of 4 epochs or more
        is validated only after each half, unless the best checkpoint or early stopping needs every epoch's score.
        """
        epochs = steps // self.facts["steps_per_epoch"]
        if steps and epochs < 3:
            return {"trainer.max_steps": steps}
        if epochs >= 4 and not (self.config.checkpoint.best or self.config.checkpoint.patience):
            return {"trainer.max_epochs": epochs, "trainer.check_val_every_n_epoch": epochs // 2}
        return {"trainer.max_epochs": epochs}

    def overrides(self, recipe: Recipe, earlier: Recipe) -> list[str]:
        """Return the overrides for a run that turns the result of `earlier` into `recipe`.

        A key that the user has fixed is never overridden.
        """
        trains = recipe.steps > 0 if self.sets_length else bool(self.config.trainer.max_epochs)
        groups = self._compression(recipe, earlier, trains)
        # `facts` is empty for the first trial, which runs before the survey, and for a language model, which has none.
        if self.facts and (trains or self.sets_length):
            groups["calibration"] = {"calibration.samples": self.samples}
        # A task that "imitates" learns from the dense model's outputs in place of labels, so it distils already.
        if self.facts and trains and not self.facts.get("imitates"):
            groups["distill"] = self._distillation()
        # The extra method replaces the one chosen above for its group. Of that one's overrides, it keeps those for
        # which it has an option too, such as "prune.sparsity" if it has the option "sparsity".
        if recipe.method is not None:
            group, kind = recipe.method.split("=")
            method_keys = METHODS[group][kind].options.keys()
            kept = {key: value for key, value in groups.get(group, {}).items() if key.partition(".")[2] in method_keys}
            groups[group] = {group: kind, **kept}
        overrides: Overrides = {}
        for group, values in groups.items():
            # In a group whose method the user has chosen, the search may still set the depth.
            if group not in self.fixed or (group in _SEARCHABLE_KINDS and self.varies(group)):
                overrides |= values
        if trains and recipe.lr is not None and "optim" not in self.fixed:
            overrides["optim.lr"] = f"{recipe.lr:.2g}"
        for key, fact in (("data.tuning_batch_size", "batch_size"), ("trainer.precision", "precision")):
            if trains and self.facts.get(fact):
                overrides[key] = self.facts[fact]
        if self.facts and self.sets_length:
            overrides |= self._length(recipe.steps)
        return [f"{key}={value}" for key, value in overrides.items() if key not in self.fixed]


def recipe_in(trial: Trial) -> Recipe:
    return Recipe(**trial["recipe"])
