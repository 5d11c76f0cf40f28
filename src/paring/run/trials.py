"""A search's trial: a run that ends with its files, and never sees the test split."""

import time
from pathlib import Path
from typing import Any, TypedDict

from lightning.pytorch import Callback, LightningModule, Trainer

from paring.errors import HopelessError
from paring.records.searches import LATE
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.files import exporting
from paring.run.training.monitor import Monitor
from paring.system.files import write_json

RESULT = "trial.json"
STOP = "stop.json"
"""What a trial that stops itself adds to its entry in the search."""
_JUDGED_FROM = 0.4  # of the training, before which a high learning rate hides how good the model is
_WARM_SECONDS = 10  # before which the first, slow steps weigh too much
_EARLY = (0.03, 0.25)  # of the seconds allowed: enough to tell the pace, and few enough to start again


class TrialOrder(TypedDict, total=False):
    hopeless: float
    """The validation score beyond which the training stops."""
    seconds: float
    """The training stops early on if its pace shows that it would take longer."""
    deadline: float
    """The time at which a trial that runs in the search's own process stops."""


class GivingUp(Callback):
    def __init__(self, limit: float, folder: Path) -> None:
        self.limit, self.folder = limit, folder

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module: Any = pl_module
        metric, done = module.task.metric, trainer.global_step / trainer.estimated_stepping_batches
        if not trainer.sanity_checking and _JUDGED_FROM <= done < 0.75:
            score = float(trainer.callback_metrics[f"val/{metric.name}"])
            if score < self.limit if metric.higher_is_better else score > self.limit:
                write_json(self.folder / STOP, {"stopped": "hopeless"})
                raise HopelessError(f"it was far below the dense model after {done:.0%} of its training: {score:.4g}")


class Deadline(Callback):
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def on_train_batch_end(self, *_: Any) -> None:
        if time.time() > self.deadline:
            raise HopelessError(LATE)


class Pacing(Callback):
    """Leaves the pace in `folder`, for the search to plan with."""

    def __init__(self, limit: float, monitor: Monitor, folder: Path) -> None:
        self.limit, self.monitor, self.folder = limit, monitor, folder

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        seconds, steps = self.monitor.seconds, trainer.global_step
        early = steps and max(_WARM_SECONDS, _EARLY[0] * self.limit) <= seconds <= _EARLY[1] * self.limit
        if early and (needed := seconds / steps * self.monitor.total) > self.limit:
            write_json(self.folder / STOP, {"stopped": "slow", "steps": steps, "train_seconds": seconds})
            raise HopelessError(f"its training would have taken {needed:.0f} s, and it had {self.limit:.0f} s")


def ship_trial(compressed: Compressed, notes: list[str]) -> None:
    """Write a trial's files and its result. `notes` are the run's warnings."""
    run = compressed.run
    needs_dense = run.config.quant.size_budget is not None or run.target.weights_only
    with exporting():
        files = compressed.write_files(compressed.dense_file if needs_dense else None)
    result = {"file": files.shipped.path.name, "steps": compressed.steps, "train_seconds": compressed.train_seconds}
    write_json(run.folder.path / RESULT, {**result, "history": compressed.history, "warnings": notes})
