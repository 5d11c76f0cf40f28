"""A model that the methods have finished with, whether as a whole or block by block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

from torch import nn

from paring.calibration.blockwise.outcomes import BlockOutcomes
from paring.layers.checkpoints import Checkpoint
from paring.records.summaries import History
from paring.run.context import RunContext
from paring.run.shipping.files import dense_artifact
from paring.run.stored import compressed_model, stored_dense_model
from paring.system.files import PlainData
from paring.targets.artifact import Artifact


@dataclass
class Compressed:
    """Holds a compressed model, with its dense baseline and what compressing it took.

    A large language model is compressed one block at a time. For such a model, `model` is still the dense one, and
    `outcomes` holds each block's compressed weights.
    """

    run: RunContext
    model: nn.Module
    load_dense: Callable[[], nn.Module]
    outcomes: BlockOutcomes | None = None
    steps: int = 0  # the optimizer steps that the training took
    train_seconds: float = 0.0
    one_off_seconds: float = 0.0
    """The time of the methods' work before and after the training."""
    history: History = field(default_factory=list)
    rounds: list[PlainData] = field(default_factory=list)
    """For a method that works in rounds, such as iterative pruning, the figures of each earlier round."""

    @cached_property
    def dense(self) -> nn.Module:
        return self.load_dense()

    @cached_property
    def dense_file(self) -> Artifact:
        """Return the dense model exported for the run's target, which the compressed file is compared with."""
        return dense_artifact(self.run, self.dense)

    @classmethod
    def from_checkpoint(cls, run: RunContext, checkpoint: Checkpoint) -> Self:
        """Read the model, and the figures of its training, from a finished checkpoint."""
        # Each callback saves its state here. `Monitor` is the one that records the training's scores and time.
        states = checkpoint.get("callbacks", {})
        monitor = states.get("Monitor", {"history": [], "seconds": 0.0})
        return cls(
            run,
            compressed_model(run.build, checkpoint).eval(),
            load_dense=partial(stored_dense_model, run.build, checkpoint["paring"]["dense"]),
            steps=checkpoint["global_step"],
            train_seconds=monitor["seconds"],
            one_off_seconds=checkpoint["paring"].get("seconds", 0.0),
            history=monitor["history"],
            rounds=[dict(figures) for state in states.values() for figures in state.get("rounds", ())],
        )
