"""What a search may vary, and the overrides of `paring train` that a choice stands for."""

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
"""Few weights, which matter most. A new head's are small, so a ranking across layers would take them all."""
SAMPLES = 256
"""How many samples the survey calibrates on, and scores its cut on."""
_GOALS = {"latency": "macs", "size": "weights"}
_UNTRAINED = ("none", "auto", "ptq", "channels")
_REPEATABLE = ("none", "asp", "srste", "magnitude", "gradual", "obs")
_OWN = {
    "resize": ("input",),
    "shrink": ("channels",),
    "prune": ("gradual", "magnitude"),
    "quant": ("ptq", "qat", "lsq"),
}
"""The choices of each group whose depth a search can set."""
_DEPTHS = {
    "resize": ("scale",),
    "shrink": ("macs", "weights", "latency", "sparsity"),
    "prune": ("sparsity", "ratios"),
    "quant": ("weight_bits", "size_budget"),
}


Overrides = dict[str, object]
"""Values by the keys that they override."""


@dataclass(frozen=True)
class Recipe:
    """One point of the search. Its defaults stand for the dense model."""

    scale: float = 1.0
    channels: float = 1.0
    """The share that is left: of the MACs for latency, and of the weights for size."""
    sparsity: float = 0.0
    bits: int | None = None
    steps: int = 0
    lr: float | None = None
    method: str | None = None
    """One of the user's, as `group=kind`, in place of the search's own choice for that group."""
    mix: int = 0
    """Its rank in damage among the recipes that it was sampled from."""
    blocks: int = 0
    """How many are removed."""
    format: str | None = None
    size: int | None = None
    """A language model's budget, in bytes."""
    parent: int = 0
    """The number of the trial that it goes on from, or 0. Its cuts count from the dense model all the same."""

    @property
    def shape(self) -> tuple[object, ...]:
        return self.scale, self.channels, self.sparsity, self.bits, self.blocks

    def can_follow(self, earlier: "Recipe") -> bool:
        """Return whether one run makes this of `earlier`. It undoes nothing, and has one way to `shrink`."""
        smaller = self.scale <= earlier.scale and self.channels <= earlier.channels and self.blocks >= earlier.blocks
        coarser = self.sparsity >= earlier.sparsity and (self.bits or 32) <= (earlier.bits or 32)
        return smaller and coarser and (self.channels == earlier.channels or self.blocks == earlier.blocks)


def fixed_keys(values: PlainData, typed: Collection[str]) -> set[str]:
    """Return the groups and keys that the user has chosen, in any way. `values` is the config before its check."""
    fixed = set(map(key_of, typed))
    usual_kinds = {"fold": "auto", "bn": "auto", "optim": "adamw"}
    sections = {"trainer": defaults_of("trainer/default"), "calibration": defaults_of("config")["calibration"]}
    for group in (*GROUPS, "optim"):
        kind = values[group].get("kind", "custom")
        if kind != usual_kinds.get(group, "none"):
            fixed.add(group)
        sections[group] = defaults_of(f"{group}/{kind}")
    for name, defaults in sections.items():
        fixed |= {f"{name}.{key}" for key, value in values[name].items() if value != defaults.get(key)}
    return fixed


def users_methods() -> list[str]:
    """Return the methods that the user has registered, each as `group=kind`."""
    methods = (method for group in METHODS.values() for method in group.values())
    return [f"{m.group}={m.kind}" for m in methods if not m.home.startswith("paring.")]


@dataclass
class Space:
    """What the user has left to the search. `fixed` are the groups and keys that they have set themselves."""

    goal: str
    config: Config
    fixed: set[str]
    facts: PlainData = field(default_factory=dict)
    """The survey."""
    careful: bool = False
    """Rounding after the training has cost too much, so trials train with it."""

    def varies(self, group: str) -> bool:
        """Return whether the search may choose how deep this group's method goes."""
        if group in self.fixed and self.config[group]["kind"] not in _OWN[group]:
            return False
        if group == "shrink" and self.config.prune.kind == "channel":
            return False
        return not any(f"{group}.{key}" in self.fixed for key in _DEPTHS[group])

    @property
    def samples(self) -> int:
        """How many samples a trial calibrates on."""
        return int(self.facts.get("samples", SAMPLES))

    @property
    def sets_length(self) -> bool:
        return not self.fixed & {"trainer.max_epochs", "trainer.max_steps"}

    @property
    def may_skip_training(self) -> bool:
        """Whether a trial can go without training, which a method that the user has chosen may need."""
        return self.sets_length and all(self.config[group]["kind"] in _UNTRAINED for group in GROUPS)

    @property
    def carries(self) -> bool:
        """Whether a trial may go on from another. A cut that the user has fixed would be made again in each."""
        uncut = all(self.config[group]["kind"] == "none" for group in ("resize", "shrink"))
        return self.sets_length and uncut and self.config.prune.kind in _REPEATABLE

    def label(self, recipe: Recipe, config: Config) -> str:
        """Return the label of all that has been done since the dense model, given the `config` of the last step."""
        parts: list[Any] = []
        if recipe.scale < 1:
            parts.append({"resize": {"kind": "input", "scale": recipe.scale}})
        if recipe.blocks:
            parts.append({"shrink": {"kind": "blocks", "count": recipe.blocks}})
        if recipe.channels < 1:
            parts.append({"shrink": {"kind": "channels", _GOALS[self.goal]: recipe.channels}})
        parts.append(config.picked("prune", "quant", key_of(recipe.method or "quant")))
        return " + ".join(label for label in map(short_label, parts) if label != "dense") or "dense"

    def _cuts(self, recipe: Recipe, earlier: Recipe, trains: bool) -> dict[str, Overrides]:
        """Return the overrides that make the model smaller than `earlier`, by their group."""
        groups: dict[str, Overrides] = {}
        if recipe.scale < earlier.scale:
            groups["resize"] = {"resize": "input", "resize.scale": recipe.scale}
        share = round(recipe.channels / earlier.channels, 4)
        if share < 1:
            widths = {"shrink.round_to": self.facts["round_to"], "shrink.max_ratio": self.facts["max_ratio"]}
            groups["shrink"] = {"shrink": "channels", f"shrink.{_GOALS[self.goal]}": share, **widths}
            is_augmented = self.config.data.kind not in ("table", "custom", "given")
            if is_augmented and not trains and not self.sets_length:
                groups["shrink"]["calibration.views"] = 2
        if recipe.sparsity:
            groups["prune"] = {
                "prune": "gradual" if trains else "obs",
                "prune.sparsity": recipe.sparsity,
                "prune.exclude": f"[{','.join(ENDS)}]",
            }
        if rounding := self._rounding(recipe, trains):
            groups["quant"] = rounding
        if recipe.blocks > earlier.blocks:
            groups["shrink"] = {"shrink": "blocks", "shrink.count": recipe.blocks - earlier.blocks}
        return groups

    def _rounding(self, recipe: Recipe, trains: bool) -> Overrides:
        if recipe.size:
            return {"quant": "ptq", "quant.size_budget": recipe.size}
        if recipe.format:
            return {"quant": "ptq", "quant.format": recipe.format}
        if recipe.bits is None:
            return {}
        if recipe.bits >= 7:
            return {"quant": "qat" if trains and self.careful else "ptq"}
        ends = "{@first:{weight_bits:7},@last:{weight_bits:7}}"
        return {"quant": "lsq" if trains else "ptq", "quant.weight_bits": recipe.bits, "quant.overrides": ends}

    def _distillation(self) -> Overrides:
        if not self.facts["features"]:
            return {"distill": "kd"}
        weight = 40 if self.config.optim.kind == "adamw" else 1  # SGD's steps grow with the loss, and diverge
        return {"distill": "kd", "distill.features": weight}

    def _length(self, steps: int) -> Overrides:
        """Return the overrides for a training of so many steps. A long one is validated only at half time."""
        epochs = steps // self.facts["steps_per_epoch"]
        if steps and epochs < 3:
            return {"trainer.max_steps": steps}
        if epochs >= 4 and not (self.config.checkpoint.best or self.config.checkpoint.patience):
            return {"trainer.max_epochs": epochs, "trainer.check_val_every_n_epoch": epochs // 2}
        return {"trainer.max_epochs": epochs}

    def overrides(self, recipe: Recipe, earlier: Recipe) -> list[str]:
        """Return what makes `recipe` of `earlier`. Nothing that the user has fixed is among them."""
        trains = recipe.steps > 0 if self.sets_length else bool(self.config.trainer.max_epochs)
        groups = self._cuts(recipe, earlier, trains)
        if self.facts and (trains or self.sets_length):
            groups["calibration"] = {"calibration.samples": self.samples}
        if self.facts and trains and not self.facts.get("imitates"):  # such a task's own loss is distillation
            groups["distill"] = self._distillation()
        if recipe.method is not None:
            group, kind = recipe.method.split("=")
            offered = METHODS[group][kind].options.keys()
            shared = {key: value for key, value in groups.get(group, {}).items() if key.partition(".")[2] in offered}
            groups[group] = {group: kind, **shared}
        chosen: Overrides = {}
        for group, values in groups.items():
            if group not in self.fixed or (group in _OWN and self.varies(group)):
                chosen |= values
        if trains and recipe.lr is not None and "optim" not in self.fixed:
            chosen["optim.lr"] = f"{recipe.lr:.2g}"
        for key, fact in (("data.tuning_batch_size", "batch_size"), ("trainer.precision", "precision")):
            if trains and self.facts.get(fact):
                chosen[key] = self.facts[fact]
        if self.facts and self.sets_length:
            chosen |= self._length(recipe.steps)
        return [f"{key}={value}" for key, value in chosen.items() if key not in self.fixed]


def recipe_in(trial: Trial) -> Recipe:
    return Recipe(**trial["recipe"])
