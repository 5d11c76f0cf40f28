"""Pruning and training in turns (Frankle and Carbin, 2019; Renda et al., 2020)."""

import math
from copy import deepcopy
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from paring.callbacks.base import SavedState
from paring.callbacks.lengths import steps_per_epoch, total_steps
from paring.callbacks.restarts import RestartingPruning
from paring.errors import ParingError
from paring.layers.accounts import masked_share
from paring.methods.imp import ImpOptions


def _param_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


class IterativePruning(RestartingPruning[ImpOptions]):
    """Each round removes the same share of the weights that are left, and trains again.

    On the command line the baseline is round 0, and the model is scored on the test split at the end of each round. In
    a Trainer of your own, round 0 trains the dense model. Your scheduler should then last one round, since each round
    restarts it.
    """

    declared = ImpOptions  # the class of `self.options`

    def prepare(self) -> None:  # called at the end of `__init__`
        # Checkpoints store this. "rounds" has the test scores of the finished rounds, and "done" counts the prunings so
        # far. "rates", "schedules" and "weights" are the starting values to which each round rewinds.
        self.state: SavedState = {"rounds": []}

    def cycles(self, epochs: int) -> int:
        """Return the number of rounds that prune. Unless `rounds` is set, each round lasts one epoch.

        A run asks this to build the learning rate's schedule, which it runs through once for each round.
        """
        return self.options.rounds or max(epochs - self.dense_rounds, 1)

    @property
    def dense_rounds(self) -> int:
        """Return 1 if the training must begin with a dense round, since no baseline has been trained, and else 0."""
        # The context has `initial_weights` on the command line, and not in a Trainer of the user's own.
        return 1 if self.context.initial_weights is None else 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = total_steps(trainer)
        self.pruned_rounds = self.cycles(math.ceil(total / steps_per_epoch(trainer)))
        round_steps = total // (self.pruned_rounds + self.dense_rounds)
        if not round_steps:
            raise ParingError(f"{self.pruned_rounds} rounds need more than {total} steps of training")
        # These are the optimizer steps at which the pruned rounds begin.
        self.starts = range(self.dense_rounds * round_steps, total, round_steps)[: self.pruned_rounds]
        if "rates" not in self.state:  # a resumed run has them from its checkpoint
            self.state["rates"] = [group["lr"] for group in _param_groups(trainer)]
            self.state["schedules"] = [deepcopy(entry.scheduler.state_dict()) for entry in trainer.lr_scheduler_configs]
            # With no weights stored, each round loads nothing, and so goes on from the trained ones.
            self.state["weights"] = self.initial_weights() if self.options.rewind == "weights" else {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        step = trainer.global_step
        done = self.state.get("done", 0)
        if done < self.pruned_rounds and step >= self.starts[done]:
            self._next_round(trainer, done + 1)
        # Without rewinding, the pruned rounds train at a small fixed rate, which overrules the scheduler at each step.
        if self.options.rewind == "none" and step >= self.starts[0]:
            for group, rate in zip(_param_groups(trainer), self.state["rates"], strict=True):
                group["lr"] = self.options.fine_tuning_rate * group.get("initial_lr", rate)

    def _next_round(self, trainer: Trainer, number: int) -> None:
        """Begin the pruned round `number`, counted from 1.

        This scores the round that has ended, prunes further, and rewinds the optimizer and its schedule.
        """
        step = trainer.global_step
        # A control experiment, which shuffles the last mask or draws new weights for it, scores no earlier round.
        if number > 1 and self.options.control == "none" and self.context.test is not None:
            # "level" is the sparsity that the round aimed at, and "sparsity" is the one that the masks really have.
            level = self.sparsity_after(number - 1, self.pruned_rounds)
            point = {"level": level, "sparsity": masked_share(self.model), "steps": step}
            self.state["rounds"].append(point | self.context.test(self.model))
        masks = self.masks_at(self.sparsity_after(number, self.pruned_rounds), step)
        self.state["done"] = number
        if number == self.pruned_rounds:
            self.set_final_masks(masks, self.state["weights"])  # this also makes any control experiment
        else:
            self.set_masks(masks)
            self.load(self.state["weights"])  # rewinds the weights, and keeps the masks
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        for entry, initial_state in zip(trainer.lr_scheduler_configs, self.state["schedules"], strict=True):
            entry.scheduler.load_state_dict(deepcopy(initial_state))
        for group, rate in zip(_param_groups(trainer), self.state["rates"], strict=True):
            group["lr"] = rate

    def settled(self, trainer: Trainer) -> bool:
        """Return whether the last pruning has been done.

        This is asked after each validation, since early stopping and the choice of the best weights wait for it.
        """
        return trainer.global_step > self.starts[-1]

    def state_dict(self) -> SavedState:
        return self.state

    def load_state_dict(self, state_dict: SavedState) -> None:
        self.state = state_dict
