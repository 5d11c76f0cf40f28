"""Methods' one-off work: in which order it is done, and when it is done again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING

import torch
from torch import nn

from paring.callbacks.context import Context
from paring.callbacks.options import Keywords
from paring.errors import ParingError
from paring.layers.checkpoints import apply_recipe, other_structure
from paring.layers.masks import follow_stored_masks
from paring.layers.recipe import Recipe, recipe_of

if TYPE_CHECKING:
    from paring.callbacks.base import AnyMethod

Methods = Sequence["AnyMethod"]
"""The compression callbacks of one model, in any order."""


class Stage(IntEnum):
    """Orders the one-off work, whatever the order in which the callbacks are listed."""

    TEACHER = 0
    SHRINK = 1
    PRUNE = 2
    REESTIMATE = 3
    FOLD = 4
    QUANTIZE = 5
    AVERAGE = 6
    RESIZE = 7
    """It comes before `SHRINK`."""
    DEPTH = 8
    """It comes between `RESIZE` and `SHRINK`."""


@contextmanager
def own_randomness() -> Iterator[None]:
    """Draw the same sample on every rank and every restart, without disturbing training's own random numbers."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def shared_options(methods: Methods) -> Keywords:
    """Return the keywords that all methods share. Two different values for one are refused."""
    options: Keywords = {}
    for method in methods:
        for key, value in method.shared.items():
            if value is None:
                continue
            first = options.setdefault(key, value)
            if first is not value and first != value:
                raise ParingError(f"the callbacks disagree on {key}=; give it to one of them only")
    return options


def _turn(method: "AnyMethod") -> float:
    """Return the method's place in the order, which for two stages is not their number."""
    return {Stage.RESIZE: Stage.SHRINK - 0.5, Stage.DEPTH: Stage.SHRINK - 0.25}.get(method.stage, method.stage)


def begin(methods: Methods, model: nn.Module, context: Context) -> None:
    """Do the one-off work that the model's recipe does not list as done."""
    applied = recipe_of(model).setdefault("applied", [])
    context.prunes = any(method.stage == Stage.PRUNE for method in methods)
    for method in methods:
        rivals = [type(other).__name__ for other in methods if other.stage == method.stage]
        if len(rivals) > 1:
            raise ParingError(f"{' and '.join(rivals)} would fill the same slot; use one of them")
        method.attach(model, context)
    for method in sorted(methods, key=_turn):
        if method.state_key not in applied:
            method.apply()
            applied.append(method.state_key)
            recipe_of(model).setdefault("settings", {})[method.state_key] = method.settings


def finish(methods: Methods) -> None:
    """Finish in reverse order: the averaged weights come in, then are quantized, then statistics are re-estimated."""
    for method in sorted(methods, key=_turn, reverse=True):
        method.finish()


def follow(methods: Methods, model: nn.Module, stored: Recipe, undo: Callable[[], None] | None) -> None:
    """Give a resumed model its checkpoint's structure, where the same settings have just given it another one.

    A plan may rest on timings, and a later release may reach more layers. `undo` makes the model dense again.
    """
    present = recipe_of(model)
    follow_stored_masks(model, stored.get("masks", {}))
    if undo is None or not other_structure(present, stored) or present["applied"] != stored.get("applied"):
        return
    if "settings" in stored:
        same = not any(method.changed_since(stored) for method in methods)
    else:  # all that shows is that the checkpoint left alone what is now reached
        left = {entry["name"] for entry in stored.get("skipped", [])}
        same = bool(left - {entry["name"] for entry in present.get("skipped", [])})
    if same:
        undo()
        apply_recipe(model, stored)


def forget_changed(methods: Methods, model: nn.Module, context: Context) -> None:
    """Mark a method's one-off work as not done if the model was made with other settings, such as a lower sparsity."""
    earlier = recipe_of(model).get("settings", {})
    applied = recipe_of(model).get("applied", [])
    for method in methods:
        if method.state_key not in applied:
            continue
        method.attach(model, context)
        stored = earlier.get(method.state_key)
        unchanged = method.explains_model() if stored is None else method.has_settings(stored)
        if not unchanged:
            applied.remove(method.state_key)
