"""The recipe: plain data, kept on the model, from which its compressed structure can be built again.

It records which channels were removed, which layers have masks, which batch norms are folded into the layers before
them, and where the quantizers are. Every checkpoint stores it.
"""

import copy
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from torch import nn

from paring.formats.nm import Pattern
from paring.graph.channels.edits import Cuts
from paring.records.summaries import Note
from paring.system.files import PlainData

Bits = dict[str, int]
"""For each layer's name, the number of bits of its weight, or of its input."""
NormPairs = dict[str, str]
"""For each layer's name, the name of the batch norm that follows it."""


class LayerEntry(TypedDict):
    """Records a layer that has slots, which are the places for a mask, a folded norm and quantizers.

    The layer is `exposed` if code outside its own forward reads its weight.
    """

    exposed: bool


class MaskEntry(TypedDict):
    """Records a layer's mask, and the N:M pattern that it promises."""

    pattern: Pattern | None
    straight_through: bool  # whether the pruned weights get gradients too
    inherited: NotRequired[bool]
    """The mask holds zeros that the starting weights already had."""
    held: NotRequired[bool]
    """The mask may change, but it must keep the zeros of an earlier mask, which is the buffer `earlier_mask`."""


class FoldEntry(TypedDict):
    """Records which batch norms are folded into which layers."""

    exact: bool  # whether training runs the folded weight, and corrects its output to the batch's statistics
    pairs: NormPairs


class QuantizerEntry(TypedDict):
    """Holds the keywords of one `ActivationQuantizer`."""

    bits: int
    sign: str | None  # "signed" or "unsigned" if the graph proves it, and None if calibration decides
    ceiling: float | None  # set if the quantizer also computes the ReLU (infinity) or the ReLU6 (6) before it
    asymmetric: NotRequired[bool]  # whether a signed tensor gets a zero point
    function: NotRequired[str]  # another activation that the quantizer computes, such as a SiLU
    dynamic_axes: NotRequired[list[int]]  # if the range is found at run time, the axes over which it is taken
    window: NotRequired[list[float]]  # values outside this interval do not widen the range


class FactorGroup(TypedDict):
    """Lists tensors that share a factor for each channel. In the exported file they are divided by those factors.

    Dividing makes the channels' ranges more alike, so that one scale suits them all.
    """

    channels: int
    quantizers: list[str]  # the paths of the tensors' quantizers
    writers: list[str]
    """The layers that divide their outputs by the factors."""
    readers: list[str]
    """The layers that multiply their weights by the factors."""
    dividing: list[str]
    """The quantizers whose input is not divided yet, so that they divide it by the factors."""
    restoring: list[str]
    """The quantizers that multiply their result by the factors again, because a float operator reads it."""
    declined: NotRequired[bool]
    """The factors are not worth the time that they cost, so they stay one."""


class Placement(TypedDict):
    """Says where activations are quantized.

    A quantizer is named by its path in the model, and a tensor by the key of its node in the model's traced graph.
    """

    quantizers: dict[str, QuantizerEntry]
    inputs: dict[str, str]
    """The quantizer that each layer's input passes through."""
    tensors: dict[str, str]  # the quantizer that rounds each tensor
    restated: dict[str, str]
    """The quantizer of each tensor that needs no rounding, because it only moves the values of a rounded tensor."""
    fed: list[str]
    """The layers whose input the graph quantizes. The others quantize it themselves."""
    parts: NotRequired[list[str]]
    """The modules that are traced separately, if the whole model cannot be. A part's keys start with its name."""
    opened: NotRequired[bool]
    """Whether the activations inside folded norms, as timm has them, are separate nodes of the graph."""
    factor_groups: NotRequired[list[FactorGroup]]


class QuantEntry(TypedDict):
    """Records all that `install_quantizers` needs."""

    weights: Bits
    # These two name the rule that gives a quantizer its range, such as "abs_max".
    weight_type: str
    activation_type: str
    moving_rate: float  # the decay, if that rule is a moving average
    plan: Placement
    runtime: NotRequired[str]
    format: NotRequired[str]
    group_size: NotRequired[int]
    symmetric: NotRequired[bool]
    smoothed: NotRequired[list[str]]
    """The layers that divide each input channel by a factor before rounding, and multiply their weights by it."""
    float_layers: NotRequired[int]
    """How many of the first layers were left to compute in float."""
    widened: NotRequired[list[str]]
    """The layers that were left in float, because integers there were measured to cost accuracy or time."""


class Recipe(TypedDict, total=False):
    """Describes a model's compressed structure, and what the methods did or left alone."""

    channels: list[Cuts]  # the removals of channels, in order
    layers: dict[str, LayerEntry]
    """Each layer that has slots, in the order in which they run."""
    masks: dict[str, MaskEntry]
    keep_zeros: bool  # False if the zeros of already pruned starting weights may grow back
    rounded: list[str]
    """The layers whose starting weights have zeros only because they were rounded, not because they were pruned."""
    fold: FoldEntry
    quant: QuantEntry
    skipped: list[Note]  # what a method left alone, and why
    remarks: list[Note]  # where a method could not act in its usual way, and why
    applied: list[str]
    """The callbacks that have done their one-off work, in order."""
    settings: dict[str, dict[str, str]]
    """The options of each callback in `applied`, as JSON."""


def recipe_of(model: nn.Module) -> Recipe:
    """Return the model's own recipe, which callers may change. It starts empty."""
    recipe: Recipe = model.__dict__.setdefault("_paring_recipe", {})
    return recipe


def child_path(parent: str, name: str) -> str:
    """Return the dotted path of `name` within the module `parent`, which is '' for the model itself."""
    return f"{parent}.{name}".lstrip(".")


def entries_within(path: str, entries: Mapping[str, Any]) -> PlainData:
    """Return the entries whose names lie in the module at `path`, under their names relative to it."""
    return {name.removeprefix(f"{path}."): entry for name, entry in entries.items() if name.startswith(f"{path}.")}


def only_rounded(recipe: Recipe) -> list[str]:
    """Return the layers that are quantized and have no mask."""
    return [name for name in recipe.get("quant", {}).get("weights", ()) if name not in recipe.get("masks", {})]


def runtime_of(model: nn.Module) -> str:
    """Return the name of the runtime that the model is quantized for."""
    return recipe_of(model).get("quant", {}).get("runtime", "cpu")


def format_of(model: nn.Module) -> str:
    """Return the number format of the model's quantized tensors."""
    return recipe_of(model).get("quant", {}).get("format", "int")


def _note(model: nn.Module, key: Literal["skipped", "remarks"], note: Note) -> None:
    notes = recipe_of(model).setdefault(key, [])
    if note not in notes:
        notes.append(note)


def skipped_by(model: nn.Module, *methods: str) -> list[Note]:
    """Return the notes on what these methods left alone. Notes under "all" are on what no method can compress."""
    return [note for note in recipe_of(model).get("skipped", []) if note["method"] in methods]


def note_skipped(model: nn.Module, name: str, method: str, reason: str) -> None:
    """Record, once, that `method` left a layer or a parameter alone."""
    _note(model, "skipped", Note(name=name, method=method, reason=reason))


def note_fallback(model: nn.Module, name: str, reason: str, *, method: str = "prune") -> None:
    """Record, once, that `method` could not treat a layer in its usual way."""
    _note(model, "remarks", Note(name=name, method=method, reason=reason))


def submodel(model: nn.Module, path: str) -> nn.Module:
    """Return a submodule as a model of its own, so that it can be exported. It shares its layers with `model`."""
    whole = recipe_of(model)
    part = copy.copy(model.get_submodule(path))  # a shallow copy, so that the original gets no recipe of its own
    vars(part).pop("_paring_recipe", None)  # any recipe that came with the copy belongs to the original
    recipe = recipe_of(part)
    if "layers" in whole:
        recipe["layers"] = entries_within(path, whole["layers"])
        recipe["masks"] = entries_within(path, whole.get("masks", {}))
    if "quant" in whole:
        # `entries_within` takes a mapping, so the list of names goes through it as a dict's keys.
        smoothed = list(entries_within(path, dict.fromkeys(whole["quant"].get("smoothed", ()))))
        recipe["quant"] = whole["quant"] | {
            "weights": entries_within(path, whole["quant"]["weights"]),
            "smoothed": smoothed,
        }
    return part
