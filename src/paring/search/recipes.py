"""What a search may vary, and the overrides of `paring train` that a choice stands for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from paring.config.defaults import defaults_of
from paring.config.schema import Config
from paring.config.words import key_of
from paring.plugins.method import GROUPS
from paring.plugins.registry import METHODS
from paring.records.searches import Trial
from paring.reports.labels import short_label

ENDS = ("@first", "@last")
"""Few weights, which matter most. A new head's are small, so a ranking across layers would take them all."""
SAMPLES = 256
"""How many the survey calibrates on, and scores its cut on."""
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


@dataclass(frozen=True)
class Recipe:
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


def fixed_keys(values: Mapping[str, Any], typed: Collection[str]) -> set[str]:
    """The groups and keys that the user has chosen, on the command line or in a file. `values` is not checked yet."""
    fixed, usual = set(map(key_of, typed)), {"fold": "auto", "bn": "auto", "optim": "adamw"}
    sections = {"trainer": defaults_of("trainer/default"), "calibration": defaults_of("config")["calibration"]}
    for group in (*GROUPS, "optim"):
        if (kind := values[group].get("kind", "custom")) != usual.get(group, "none"):
            fixed.add(group)
        sections[group] = defaults_of(f"{group}/{kind}")
    for name, defaults in sections.items():
        fixed |= {f"{name}.{key}" for key, value in values[name].items() if value != defaults.get(key)}
    return fixed


def users_methods() -> list[str]:
    """Those that plugins have registered."""
    methods = (method for group in METHODS.values() for method in group.values())
    return [f"{m.group}={m.kind}" for m in methods if not m.options.__module__.startswith("paring.")]


@dataclass
class Space:
    goal: str
    config: Config
    fixed: set[str]
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The survey."""
    careful: bool = False
    """Rounding after the training has cost too much, so trials train with it."""

    def varies(self, group: str) -> bool:
        if group in self.fixed and self.config[group]["kind"] not in _OWN[group]:
            return False
        if group == "shrink" and self.config.prune.kind == "channel":
            return False
        return not any(f"{group}.{key}" in self.fixed for key in _DEPTHS[group])

    @property
    def samples(self) -> int:
        """How many a trial calibrates on."""
        return int(self.facts.get("samples", SAMPLES))

    @property
    def sets_length(self) -> bool:
        return not self.fixed & {"trainer.max_epochs", "trainer.max_steps"}

    @property
    def may_skip_training(self) -> bool:
        """A method that the user has chosen may need it."""
        return self.sets_length and all(self.config[group]["kind"] in _UNTRAINED for group in GROUPS)

    @property
    def carries(self) -> bool:
        """Whether a trial may go on from another. A cut that the user has fixed would be made again in each."""
        uncut = all(self.config[group]["kind"] == "none" for group in ("resize", "shrink"))
        return self.sets_length and uncut and self.config.prune.kind in _REPEATABLE

    def label(self, recipe: Recipe, config: Config) -> str:
        """Return the label of all that has been done since the dense model, given the `config` of the last step."""
        parts: list[Any] = [{"resize": {"kind": "input", "scale": recipe.scale}}] * (recipe.scale < 1)
        parts += [{"shrink": {"kind": "blocks", "count": recipe.blocks}}] * (recipe.blocks > 0)
        parts += [{"shrink": {"kind": "channels", _GOALS[self.goal]: recipe.channels}}] * (recipe.channels < 1)
        own = "prune", "quant", *([recipe.method.partition("=")[0]] if recipe.method else [])
        labels = map(short_label, [*parts, {group: config[group] for group in own}])
        return " + ".join(label for label in labels if label != "dense") or "dense"

    def _steps(self, recipe: Recipe, earlier: Recipe, trains: bool) -> dict[str, dict[str, object]]:
        groups: dict[str, dict[str, object]] = {}
        if recipe.scale < earlier.scale:
            groups["resize"] = {"resize": "input", "resize.scale": recipe.scale}
        if (share := round(recipe.channels / earlier.channels, 4)) < 1:
            widths = {"shrink.round_to": self.facts["round_to"], "shrink.max_ratio": self.facts["max_ratio"]}
            groups["shrink"] = {"shrink": "channels", f"shrink.{_GOALS[self.goal]}": share, **widths}
            groups["shrink"] |= (
                {}
                if trains or self.sets_length or self.config.data.kind in ("table", "custom", "given")
                else {"calibration.views": 2}
            )
        if recipe.sparsity:
            groups["prune"] = {"prune": "gradual" if trains else "obs", "prune.sparsity": recipe.sparsity}
            groups["prune"]["prune.exclude"] = f"[{','.join(ENDS)}]"
        if recipe.bits is not None:
            narrow = recipe.bits < 7
            groups["quant"] = {"quant": "ptq" if not trains else "lsq" if narrow else "qat" if self.careful else "ptq"}
            if narrow:
                ends = "{@first:{weight_bits:7},@last:{weight_bits:7}}"
                groups["quant"] |= {"quant.weight_bits": recipe.bits, "quant.overrides": ends}
        if recipe.blocks > earlier.blocks:
            groups["shrink"] = {"shrink": "blocks", "shrink.count": recipe.blocks - earlier.blocks}
        for key, value in {"quant.format": recipe.format, "quant.size_budget": recipe.size}.items():
            groups |= {"quant": {"quant": "ptq", key: value}} if value else {}
        if self.facts and (trains or self.sets_length):
            groups["calibration"] = {"calibration.samples": self.samples}
        if trains and self.facts and not self.facts.get("imitates"):  # such a task's own loss is distillation
            weight = 40 if self.config.optim.kind == "adamw" else 1  # SGD's steps grow with the loss, and diverge
            groups["distill"] = {"distill": "kd"} | ({"distill.features": weight} if self.facts["features"] else {})
        return groups

    def overrides(self, recipe: Recipe, earlier: Recipe) -> list[str]:
        """Return what makes `recipe` of `earlier`. Nothing that the user has fixed is among them."""
        trains = recipe.steps > 0 if self.sets_length else bool(self.config.trainer.max_epochs)
        groups = self._steps(recipe, earlier, trains)
        if recipe.method is not None:
            group, kind = recipe.method.split("=")
            offered = METHODS[group][kind].options.keys()
            shared = {k: v for k, v in groups.get(group, {}).items() if k.partition(".")[2] in offered}
            groups[group] = {group: kind, **shared}
        chosen: dict[str, object] = {}
        for group, values in groups.items():
            if group not in self.fixed or (group in _OWN and self.varies(group)):
                chosen |= values
        if trains and recipe.lr is not None and "optim" not in self.fixed:
            chosen["optim.lr"] = f"{recipe.lr:.2g}"
        for key, fact in (("data.tuning_batch_size", "batch_size"), ("trainer.precision", "precision")):
            chosen |= {key: self.facts[fact]} if trains and self.facts.get(fact) else {}
        if self.sets_length and self.facts:
            epochs = recipe.steps // self.facts["steps_per_epoch"]
            length = {"trainer.max_steps": recipe.steps} if recipe.steps > 0 and epochs < 3 else {}
            chosen |= length or {"trainer.max_epochs": epochs}
            if epochs >= 4 and not any(self.config.checkpoint[key] for key in ("best", "patience")):
                chosen["trainer.check_val_every_n_epoch"] = epochs // 2
        return [f"{key}={value}" for key, value in chosen.items() if key not in self.fixed]


def recipe_in(trial: Trial) -> Recipe:
    return Recipe(**trial["recipe"])
