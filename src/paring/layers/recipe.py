"""The recipe: plain data, kept on the model, from which its compressed structure can be built again.

channels  removed channels, as a list of {module: {"in" | "out": indices}}
layers    {name: {"exposed": bool}} for each layer that has slots
masks     {name: {"pattern": {"n", "m", "dims"} or None, "straight_through": bool}}
fold      {"exact": bool, "pairs": {layer: norm}}
quant     the weight and activation quantizers, and where they sit
skipped   [{"name", "method", "reason"}]
applied   the callbacks whose one-off work is done
"""

from typing import Any

from torch import nn

Recipe = dict[str, Any]


def recipe_of(model: nn.Module) -> Recipe:
    recipe: Recipe = model.__dict__.setdefault("_paring_recipe", {})
    return recipe


def note_skipped(model: nn.Module, name: str, method: str, reason: str) -> None:
    entry = {"name": name, "method": method, "reason": reason}
    skipped = recipe_of(model).setdefault("skipped", [])
    if entry not in skipped:
        skipped.append(entry)
