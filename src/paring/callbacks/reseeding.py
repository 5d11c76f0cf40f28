"""Seeding the random generators from the epoch, the batch and the rank, so that a resumed run repeats its draws."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from paring.system.seeding import seed_everything


class Reseeding(Callback):
    """Seeds dropout and the like afresh for each batch, since Lightning's checkpoints hold no generator state."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Unlike Lightning's function of this name, it derives one seed from all its arguments.
        seed_everything(self.seed, "step", trainer.current_epoch, batch_idx, trainer.global_rank)
