"""Running the compression methods' one-off work in a fixed order, and deciding when it must be done again.

A method's one-off work is its `apply`, which changes the model before training, as by cutting channels or adding
quantizers. The model's recipe is the record of such changes that a checkpoint stores. Under "applied" it lists the
`state_key` of each method whose work is done, and under "settings" it has the options that the work was done with.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING

import torch
from torch import nn

from paring.callbacks.context import Context
from paring.callbacks.options import Keywords
from paring.errors import ParingError
from paring.layers.checkpoints import apply_recipe, differing_keys
from paring.layers.masks import follow_stored_masks
from paring.layers.recipe import Recipe, recipe_of

if TYPE_CHECKING:
    from paring.callbacks.base import AnyMethod

Methods = Sequence["AnyMethod"]
"""The compression callbacks of one model, in any order."""


class Stage(IntEnum):
    """Names the steps in which methods change a model before training, such as pruning and then quantizing.

    A method acts at its `stage`, whatever the order in which the callbacks are listed. Each stage takes one method.
    """

    # The stages come in the order in which they stand here, and not in that of their numbers. A stage that was
    # added later took the next free number, so that the others kept theirs.
    TEACHER = 0
    RESIZE = 7
    DEPTH = 8
    SHRINK = 1
    PRUNE = 2
    REESTIMATE = 3
    FOLD = 4
    QUANTIZE = 5
    AVERAGE = 6


@contextmanager
def own_randomness() -> Iterator[None]:
    """Draw the same sample on every rank and every restart, without disturbing training's own random numbers."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def shared_options(methods: Methods) -> Keywords:
    """Merge the options that hold for all methods but may be passed to any one of them. Refuse two that differ."""
    options: Keywords = {}
    for method in methods:
        for key, value in method.shared.items():
            if value is None:
                continue
            first = options.setdefault(key, value)
            if first is not value and first != value:
                raise ParingError(f"the callbacks disagree on {key}=; give it to one of them only")
    return options


def _sorted_by_stage(methods: Methods) -> Methods:
    return sorted(methods, key=lambda method: list(Stage).index(method.stage))


def begin(methods: Methods, model: nn.Module, context: Context) -> None:
    """Attach the methods to the model, and do the one-off work of those that its recipe does not list as applied.

    `context` holds what the methods share, such as the example input and the calibration data.
    """
    applied = recipe_of(model).setdefault("applied", [])  # the recipe's own list, which grows below
    context.prunes = any(method.stage == Stage.PRUNE for method in methods)
    for method in methods:
        same_stage = [type(other).__name__ for other in methods if other.stage == method.stage]
        if len(same_stage) > 1:
            raise ParingError(f"{' and '.join(same_stage)} would fill the same slot; use one of them")
        method.attach(model, context)
    for method in _sorted_by_stage(methods):
        if method.state_key not in applied:
            method.apply()
            applied.append(method.state_key)
            recipe_of(model).setdefault("settings", {})[method.state_key] = method.settings


def finish(methods: Methods) -> None:
    """Call each method's `finish`, in reverse order.

    So the averaged weights are loaded first, then they are quantized, and then the statistics are re-estimated.
    """
    for method in reversed(_sorted_by_stage(methods)):
        method.finish()


def follow_checkpoint(methods: Methods, model: nn.Module, stored: Recipe, undo: Callable[[], None] | None) -> None:
    """On resuming, give the model the structure of the checkpoint, whose recipe is `stored`.

    The methods have just been applied again, and the same settings may have given another structure this time. That can
    happen because a plan may depend on timings, and because a later release may compress more layers. The model is then
    rebuilt from `stored`. If the settings themselves have changed, it is not.

    `undo` makes the model dense again. It is None for a model that came compressed, which is not rebuilt.
    """
    present = recipe_of(model)
    # An inherited mask keeps the zeros that the starting weights came with. Those weights may differ this time, so
    # such masks are taken from the checkpoint in any case.
    follow_stored_masks(model, stored.get("masks", {}))
    # Nothing is rebuilt if that is impossible, if the structure is the same, or if other methods were applied.
    if undo is None or not differing_keys(present, stored) or present["applied"] != stored.get("applied"):
        return
    if "settings" in stored:
        if any(method.changed_since(stored) for method in methods):
            return
    else:
        # There are no settings to compare. If the checkpoint skipped a layer that is now compressed, the difference is
        # put down to a later release, and the model is rebuilt. Otherwise the settings are taken to have changed.
        skipped_then = {entry["name"] for entry in stored.get("skipped", [])}
        skipped_now = {entry["name"] for entry in present.get("skipped", [])}
        newly_compressed = skipped_then - skipped_now
        if not newly_compressed:
            return
    undo()
    apply_recipe(model, stored)  # repeats the recorded changes of structure on the dense model


def forget_changed(methods: Methods, model: nn.Module, context: Context) -> None:
    """Mark a method's one-off work as not done if the model was made with other settings, such as a lower sparsity."""
    earlier_settings = recipe_of(model).get("settings", {})
    applied = recipe_of(model).get("applied", [])
    for method in methods:
        if method.state_key not in applied:
            continue
        method.attach(model, context)
        stored = earlier_settings.get(method.state_key)
        # Without stored settings, it is enough that the present ones could have produced the model.
        unchanged = method.explains_model() if stored is None else method.has_settings(stored)
        if not unchanged:
            applied.remove(method.state_key)
