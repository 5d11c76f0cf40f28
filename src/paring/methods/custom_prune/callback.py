"""Masks from a function of the user's."""

from functools import cached_property

import torch

from paring.callbacks.masks import ScheduledPruning
from paring.errors import ParingError, warn
from paring.layers.adoption import make_compressible
from paring.layers.masks import open_masks, set_mask
from paring.layers.scores import asked_of
from paring.methods.custom_prune import CustomPruneOptions
from paring.system.user_code import Rule


class CustomPruning(ScheduledPruning[CustomPruneOptions]):
    """`target(weight, **arguments)` gives a mask of the weight's shape, in which True means kept.

    It also gets those that it names of `progress` and of what a score may name. With `progress`, which goes from 0 to 1
    over the window, it is asked again at every update; otherwise once.
    """

    declared = CustomPruneOptions
    positional = ("target",)

    @cached_property
    def rule(self) -> Rule:
        return Rule(self.options.target, "prune._target_", self.options.arguments)

    @property
    def steady(self) -> bool:
        return not self.rule.takes("progress")

    @property
    def _at_once(self) -> bool:
        """Tell whether the masks are set before statistics and ranges are estimated, as other methods' are."""
        return self.steady and self.options.start_epoch == 0

    def apply(self) -> None:
        make_compressible(self.model, self.context.example)
        open_masks(self.model, self.layers(), regrow=True)
        if not self.context.trains or self._at_once:
            self._ask(1.0, 0, last=True)

    def update(self, progress: float, step: int, *, last: bool) -> None:
        if not self.steady or (step == self.updates[0] and not self._at_once):
            self._ask(progress, step, last=last)

    def _ask(self, progress: float, step: int, *, last: bool) -> None:
        """Set the masks that the rule gives."""
        layers = self.layers()
        masks = asked_of(self.rule, self.model, layers, self.context.evidence, step, progress=progress)
        for name, mask in masks.items():
            if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
                raise ParingError(f"{self.rule} must give True or False for each weight, but not so for {name}")
            set_mask(layers[name], mask.bool())
        if (last or self.steady) and all(mask.all() for mask in masks.values()):
            warn(f"{self.rule} keeps every weight, so nothing was pruned")
