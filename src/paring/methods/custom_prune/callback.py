"""Masks from a function of the user's."""

from functools import cached_property

from lightning.pytorch import LightningModule, Trainer

from paring.callbacks.masks import ScheduledPruning
from paring.errors import ParingError, warn
from paring.layers.masks import set_mask
from paring.layers.scores import rule_results
from paring.methods.custom_prune import CustomPruneOptions
from paring.system.user_code import KeywordFilter


class CustomPruning(ScheduledPruning[CustomPruneOptions]):
    """Prunes with the masks that your function `target(weight, **arguments)` returns.

    A mask has the weight's shape, and True means that the weight is kept. The function may also have any of these
    parameters, which Paring then fills in: `progress`, `name`, `layer`, `input_rms`, `gradient`, `fisher` and `flow`.
    All but `progress` mean the same as for a score.

    When the function is called:

    - If it takes `progress`, it is called at every update from `start_epoch` to `end_epoch`, while `progress` rises
      from 0 to 1.
    - Otherwise it is called once: before training if `start_epoch` is 0, and else when training reaches `start_epoch`.
    - If there is no training, it is called once, with a `progress` of 1.
    """

    declared = CustomPruneOptions  # the class of `self.options`
    positional = ("target",)  # the option that may be passed without a keyword

    @cached_property
    def rule(self) -> KeywordFilter:
        """The user's function with its arguments. Messages refer to it by its key in the config."""
        return KeywordFilter(self.options.target, "prune._target_", self.options.arguments)

    @property
    def reaches_target_at_once(self) -> bool:
        # A function that does not take `progress` gives its final masks at the first update.
        return not self.rule.takes("progress")

    def apply(self) -> None:  # called once, before training
        # This gives the layers masks, and prunes now if the masks are due before training. With `regrow`, a later mask
        # may bring back a weight that an earlier one pruned.
        self.start(regrow=True, at_once=self.reaches_target_at_once)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.reaches_target_at_once:
            # The function is called only once, so keep only the first of the steps that update the masks.
            self.updates = self.updates[:1]
            if self.options.start_epoch == 0:
                self.done = 1  # `apply` has made that one update already

    def update(self, progress: float, step: int) -> None:
        # The base class calls this at each update of the masks.
        layers = self.layers()
        # This calls the user's function on each layer's weight. `evidence` is the data for arguments like `gradient`.
        masks = rule_results(self.rule, self.model, layers, self.context.evidence, step, progress=progress)
        for name, mask in masks.items():
            if (mask != mask.bool()).any():  # 0 and 1 may stand for False and True
                raise ParingError(f"{self.rule} must give True or False for each weight, but not so for {name}")
            set_mask(layers[name], mask.bool())
        if progress == 1 and all(mask.all() for mask in masks.values()):
            warn(f"{self.rule} keeps every weight, so nothing was pruned")
