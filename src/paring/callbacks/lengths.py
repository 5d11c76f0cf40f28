"""How long a training is, in optimizer steps."""

from lightning.pytorch import Trainer

from paring.errors import ParingError


def steps_per_epoch(trainer: Trainer) -> int:
    if trainer.num_training_batches == float("inf"):
        raise ParingError("a schedule in epochs needs a training loader with a length, or limit_train_batches")
    return -(-int(trainer.num_training_batches) // trainer.accumulate_grad_batches)


def total_steps(trainer: Trainer) -> int:
    total = trainer.estimated_stepping_batches
    if not 0 <= total < float("inf"):
        raise ParingError("a schedule needs a training of known length; set max_epochs or max_steps")
    return int(total)
