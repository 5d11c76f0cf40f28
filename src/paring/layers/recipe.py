"""The recipe: plain data, kept on the model, from which its compressed structure can be built again.

channels  removed channels, as a list of {module: {"in" | "out": indices}}
layers    {name: {"exposed": bool}} for each layer that has slots
masks     {name: {"pattern": {"n", "m", "dims"} or None, "straight_through": bool}}; "inherited" marks zeros that the
          weights came with, and "held" a moving mask that stays within an earlier one
fold      {"exact": bool, "pairs": {layer: norm}}
quant     the weight and activation quantizers, and where they sit
skipped   [{"name", "method", "reason"}]
remarks   the same, for layers that were compressed in a simpler way than was asked
applied   the callbacks whose one-off work is done
settings  {callback: {keyword: its value as JSON}}, with which that work was done
"""

from typing import Any

from torch import nn

Recipe = dict[str, Any]


def recipe_of(model: nn.Module) -> Recipe:
    recipe: Recipe = model.__dict__.setdefault("_paring_recipe", {})
    return recipe


def _note(model: nn.Module, part: str, name: str, method: str, reason: str) -> None:
    entry, entries = {"name": name, "method": method, "reason": reason}, recipe_of(model).setdefault(part, [])
    if entry not in entries:
        entries.append(entry)


def note_skipped(model: nn.Module, name: str, method: str, reason: str) -> None:
    _note(model, "skipped", name, method, reason)


def note_remark(model: nn.Module, name: str, reason: str) -> None:
    _note(model, "remarks", name, "prune", reason)
