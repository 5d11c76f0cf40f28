"""The recipe: plain data, kept on the model, from which its compressed structure can be built again."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from torch import nn

from paring.formats.nm import Pattern
from paring.graph.channels.edits import Cuts
from paring.records.summaries import Note


class LayerEntry(TypedDict):
    exposed: bool


class MaskEntry(TypedDict):
    pattern: Pattern | None
    straight_through: bool
    inherited: NotRequired[bool]
    """The weights came with these zeros."""
    held: NotRequired[bool]
    """The mask moves, within an earlier one."""


class FoldEntry(TypedDict):
    exact: bool
    pairs: dict[str, str]
    """{layer: norm}"""


class QuantizerEntry(TypedDict):
    bits: int
    sign: str | None
    ceiling: float | None
    asymmetric: NotRequired[bool]
    function: NotRequired[str]
    window: NotRequired[list[float]]


class FactorGroup(TypedDict):
    """Tensors that the file holds divided by one factor for each channel. See `layers.factor_groups`."""

    channels: int
    quantizers: list[str]
    writers: list[str]
    """The layers that divide their outputs by the factors."""
    readers: list[str]
    """The layers that multiply their weights by them."""
    dividing: list[str]
    """The quantizers that get the true values, and divide them."""
    restoring: list[str]
    """The quantizers that multiply their result, for a float operator."""
    declined: NotRequired[bool]
    """The factors are not worth the time that they cost, so they stay one."""


class Placement(TypedDict):
    """A quantizer is named by its path in the model, and a tensor by its node's key."""

    quantizers: dict[str, QuantizerEntry]
    inputs: dict[str, str]
    """The quantizer that each layer's input passes through."""
    tensors: dict[str, str]
    restated: dict[str, str]
    """Tensors that are on a grid already, because they only move the values of one that is."""
    fed: list[str]
    """The layers whose input the graph quantizes. The others quantize it themselves."""
    parts: NotRequired[list[str]]
    """The modules that are traced each by itself, where the whole model cannot be. Their names lead their keys."""
    opened: NotRequired[bool]
    """The activations inside folded norms, as timm has them, are nodes of the graph."""
    factor_groups: NotRequired[list[FactorGroup]]


class QuantEntry(TypedDict):
    weights: dict[str, int]
    """Each layer's bits."""
    weight_type: str
    activation_type: str
    moving_rate: float
    plan: Placement
    runtime: NotRequired[str]
    format: NotRequired[str]
    group_size: NotRequired[int]
    symmetric: NotRequired[bool]
    smoothed: NotRequired[list[str]]
    """The layers that have smoothing factors."""
    float_layers: NotRequired[int]
    """How many of the first layers were left to compute in float."""
    widened: NotRequired[list[str]]
    """The layers that compute in float by a measurement of their damage or their time."""


class Recipe(TypedDict, total=False):
    channels: list[Cuts]
    layers: dict[str, LayerEntry]
    """Each layer that has slots, in the order in which they run."""
    masks: dict[str, MaskEntry]
    keep_zeros: bool
    rounded: list[str]
    """The layers whose starting weights have their zeros from rounding alone."""
    fold: FoldEntry
    quant: QuantEntry
    skipped: list[Note]
    remarks: list[Note]
    applied: list[str]
    """The steps: the callbacks whose one-off work is done, in order."""
    settings: dict[str, dict[str, str]]
    """The options of each, as JSON."""


def recipe_of(model: nn.Module) -> Recipe:
    recipe: Recipe = model.__dict__.setdefault("_paring_recipe", {})
    return recipe


def only_rounded(recipe: Recipe) -> list[str]:
    """The layers that are quantized and have no mask."""
    return (
        [name for name in recipe["quant"]["weights"] if name not in recipe.get("masks", {})]
        if "quant" in recipe
        else []
    )


def runtime_of(model: nn.Module) -> str:
    """The target that the model is quantized for."""
    return recipe_of(model)["quant"].get("runtime", "cpu") if "quant" in recipe_of(model) else "cpu"


def format_of(model: nn.Module) -> str:
    """The number format of the model's quantized tensors."""
    return recipe_of(model)["quant"].get("format", "int") if "quant" in recipe_of(model) else "int"


def _note(model: nn.Module, part: Literal["skipped", "remarks"], note: Note) -> None:
    if note not in (notes := recipe_of(model).setdefault(part, [])):
        notes.append(note)


def note_skipped(model: nn.Module, name: str, method: str, reason: str) -> None:
    _note(model, "skipped", Note(name=name, method=method, reason=reason))


def note_fallback(model: nn.Module, name: str, reason: str, *, method: str = "prune") -> None:
    _note(model, "remarks", Note(name=name, method=method, reason=reason))


def submodel(model: nn.Module, path: str) -> nn.Module:
    """Return a submodule as a model of its own, so that it can be exported. It shares its layers with `model`."""

    def within(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(f"{path}."): entry for name, entry in entries.items() if name.startswith(f"{path}.")}

    whole, part = recipe_of(model), copy.copy(model.get_submodule(path))
    recipe = vars(part)["_paring_recipe"] = Recipe()
    if "layers" in whole:
        recipe.update({"layers": within(whole["layers"]), "masks": within(whole.get("masks", {}))})
    if "quant" in whole:
        smoothed = list(within(dict.fromkeys(whole["quant"].get("smoothed", ()))))
        recipe["quant"] = whole["quant"] | {"weights": within(whole["quant"]["weights"]), "smoothed": smoothed}
    return part
