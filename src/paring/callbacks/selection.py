"""Lightning's checkpointing and early stopping, held back until the model is fully compressed."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from paring.callbacks.base import methods_of


def _is_fully_compressed(trainer: Trainer) -> bool:
    # A method is settled once it has reached its goal, such as the final sparsity of a schedule.
    return all(method.settled(trainer) for method in methods_of(trainer))


class CompressedCheckpoint(ModelCheckpoint):
    """Saves a best checkpoint only once the model is fully compressed, since a denser one always scores better."""

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if _is_fully_compressed(trainer):
            super()._save_topk_checkpoint(trainer, monitor_candidates)


class CompressedEarlyStopping(EarlyStopping):
    """Stops early only once the model is fully compressed, since accuracy falls while sparsity rises."""

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        if _is_fully_compressed(trainer):
            super()._run_early_stopping_check(trainer)
