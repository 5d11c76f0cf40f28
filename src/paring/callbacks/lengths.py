"""How long a training is, in optimizer steps."""

import math

from lightning.pytorch import Trainer

from paring.errors import ParingError


def steps_per_epoch(trainer: Trainer) -> int:
    """Return the optimizer steps of one epoch. A last, short accumulation counts as a step."""
    if trainer.num_training_batches == math.inf:
        raise ParingError("a schedule in epochs needs a training loader with a length, or limit_train_batches")
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def total_steps(trainer: Trainer) -> int:
    """Return the optimizer steps of the whole training. Lightning gives -1 or infinity if it cannot tell."""
    total = trainer.estimated_stepping_batches
    if not 0 <= total < math.inf:
        raise ParingError("a schedule needs a training of known length; set max_epochs or max_steps")
    return int(total)
