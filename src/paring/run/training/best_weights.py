"""Keeping the best-validated weights inside the run's checkpoint, so that they can be exported after a resume."""

from dataclasses import dataclass, field

from lightning.pytorch import Callback, LightningModule, Trainer

from paring.callbacks.base import SavedState, methods_of
from paring.layers.checkpoints import packed
from paring.records.metrics import Metric


@dataclass(eq=False)
class BestWeights(Callback):
    """Keeps the weights with the best validation score. Only a fully compressed model is a candidate.

    The weights are taken as validation saw them, which may be averaged.
    """

    metric: Metric
    from_start: bool = False
    """Whether the weights from before the training are a candidate too.

    Lightning's sanity check scores them, so it must then cover the whole validation split.
    """
    best: SavedState = field(default_factory=dict)
    """The best candidate's `score`, its `step` and its weights as `state`. It is empty until there is a candidate."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Copy the weights that were just validated. Their score is read in `on_validation_end`."""
        self.validated_state = packed(pl_module.get_submodule("model"))["state"]  # a copy of its state dict

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Keep the copied weights if they are a candidate, and score no worse than the best so far."""
        state = self.validated_state
        self.validated_state = {}
        # A method has "settled" once the model is as compressed as that method will make it.
        is_candidate = self.from_start or (
            not trainer.sanity_checking and all(method.settled(trainer) for method in methods_of(trainer))
        )
        if is_candidate:
            score = float(trainer.callback_metrics[f"val/{self.metric.name}"])
            # `lost` is by how much the new score is worse than the best. Of two equal scores, the later one wins.
            if not self.best or self.metric.lost(self.best["score"], score) <= 0:
                self.best = {"score": score, "step": trainer.global_step, "state": state}

    def state_dict(self) -> SavedState:
        return self.best

    def load_state_dict(self, state_dict: SavedState) -> None:
        self.best = state_dict
