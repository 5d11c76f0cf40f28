"""The callback that folds batch norms before training, and freezes their statistics late in it.

The model's recipe is its record of how it has been compressed. Its entry "fold" lists the folded pairs.
"""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from paring.callbacks.base import CompressionCallback, SavedState
from paring.callbacks.lengths import total_steps
from paring.callbacks.order import Stage
from paring.errors import ParingError
from paring.layers.folds import fold_bn, folded_norms, freeze_bn
from paring.layers.recipe import recipe_of
from paring.methods.fold import FoldOptions

_AUTO_FREEZE = 0.8  # the share of the training after which "auto" freezes the norms


class BNFolding(CompressionCallback[FoldOptions]):
    """Folds batch norms, and freezes them once global_step >= `freeze_bn_delay`.

    Folding merges a norm into the layer before it. A frozen norm uses its running statistics, and stops updating them.

    The delay may be "auto" (the last fifth of training is frozen) or None (never). `freeze_bn` and
    `unfreeze_bn` work by hand at any time, and the delay does not overrule them afterwards.
    """

    stage = Stage.FOLD  # its place in the order in which the methods act
    declared = FoldOptions  # the class of `self.options`
    positional = ("mode",)  # the option that may be passed without a keyword
    decided = False
    """Whether the norms have been frozen or unfrozen, by the delay or by hand."""

    def explains_model(self) -> bool:
        """Return whether the model was folded in this mode, and with every pair of layer and norm that is asked for.

        This is asked when a fit starts, if the model's file does not record its settings. False makes `apply` run
        again.
        """
        recorded = recipe_of(self.model)["fold"]
        return (
            recorded["exact"] == (self.options.mode == "exact")
            and dict(self.options.pairs or {}).items() <= recorded["pairs"].items()
        )

    def apply(self) -> None:  # called once, before training
        if "fold" not in recipe_of(self.model):
            fold_bn(self.model, self.options.mode, pairs=self.options.pairs, example_input=self.context.example)
        elif not self.explains_model():
            raise ParingError("this model is folded already, in another mode or with other pairs than BNFolding has")

    def freeze_bn(self, frozen: bool = True) -> None:
        freeze_bn(self.model, frozen)
        self.decided = True

    def unfreeze_bn(self) -> None:
        self.freeze_bn(frozen=False)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's `sync_batchnorm` replaces every batch norm, and the folded ones too.
        if len(folded_norms(self.model)) != len(recipe_of(self.model)["fold"]["pairs"]):
            raise ParingError("folded batch norms have been replaced; BNFolding cannot work with sync_batchnorm")
        delay = self.options.freeze_bn_delay
        # This is the step at which the norms freeze, or None for never. Adding 0.5 rounds to the nearest step.
        self.freeze_at = int(total_steps(trainer) * _AUTO_FREEZE + 0.5) if delay == "auto" else delay

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.decided and isinstance(self.freeze_at, int) and trainer.global_step >= self.freeze_at:
            self.freeze_bn()

    def state_dict(self) -> SavedState:
        return {"decided": self.decided}

    def load_state_dict(self, state_dict: SavedState) -> None:
        self.decided = state_dict["decided"]
