"""A trial, which is one of the runs that a search tries.

A trial ends once it has written its exported files, which the search then scores. It never sees the test split. The
callbacks here stop a trial early if it scores too poorly or takes too long.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from lightning.pytorch import Callback, Trainer

from paring.errors import HopelessError
from paring.records.searches import TIME_RAN_OUT
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.files import exporting, write_files
from paring.run.training.monitor import Monitor
from paring.system.files import write_json

RESULT = "trial.json"  # the file in which a finished trial leaves its result
STOP = "stop.json"
"""The file in which a trial that stops itself says why. The search adds its content to the trial's entry."""
# A trial's score is judged only between these two shares of its training. Earlier, a high learning rate hides how good
# the model is. Later, the trial goes on whatever its score.
_JUDGED_FROM = 0.4
_JUDGED_UNTIL = 0.75
# The pace, which is the seconds per step, is not judged in the first seconds, since the first steps are slow.
_WARM_SECONDS = 10
# The pace is judged between these two shares of the allowed time: late enough to know it, early enough to start again.
_PACE_JUDGED_BETWEEN = (0.03, 0.25)


class TrialOrder(TypedDict, total=False):
    """Holds the limits that a search sets for one trial."""

    hopeless: float
    """The training stops if its validation score is worse than this."""
    seconds: float
    """The training stops near its start if its pace shows that it would take longer than this."""
    deadline: float
    """The `time.time()` at which a trial stops, if it runs in the search's own process and so cannot be killed."""


@dataclass(eq=False)
class GivingUp(Callback):
    """Stops a trial whose validation score, midway through its training, is worse than `limit`.

    It then writes the reason into the trial's `folder`.
    """

    limit: float
    folder: Path

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        share_done = trainer.global_step / trainer.estimated_stepping_batches
        if trainer.sanity_checking or not _JUDGED_FROM <= share_done < _JUDGED_UNTIL:
            return
        metric = pl_module.task.metric
        score = float(trainer.callback_metrics[f"val/{metric.name}"])
        if metric.sign * score < metric.sign * self.limit:  # the sign is -1 for a metric where lower is better
            write_json(self.folder / STOP, {"stopped": "hopeless"})
            raise HopelessError(f"it was far below the dense model after {share_done:.0%} of its training: {score:.4g}")


@dataclass(eq=False)
class Deadline(Callback):
    """Stops a trial once the clock has passed `deadline`."""

    deadline: float

    def on_train_batch_end(self, *_: Any) -> None:
        if time.time() > self.deadline:
            raise HopelessError(TIME_RAN_OUT)


@dataclass(eq=False)
class Pacing(Callback):
    """Stops a trial that would train for over `limit` seconds.

    It then writes to `folder` how many steps it took in how many seconds, so that the search knows the pace.
    """

    limit: float
    monitor: Monitor
    folder: Path

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        seconds = self.monitor.seconds
        steps = trainer.global_step
        first_share, last_share = _PACE_JUDGED_BETWEEN
        is_early = max(_WARM_SECONDS, first_share * self.limit) <= seconds <= last_share * self.limit
        if steps == 0 or not is_early:
            return
        needed = seconds / steps * self.monitor.total  # `total` is the number of steps in the whole training
        if needed > self.limit:
            write_json(self.folder / STOP, {"stopped": "slow", "steps": steps, "train_seconds": seconds})
            raise HopelessError(f"its training would have taken {needed:.0f} s, and it had {self.limit:.0f} s")


def trial_callbacks(trial: TrialOrder, monitor: Monitor, folder: Path, ranks: int) -> Iterator[Callback]:
    """Yield the callbacks that hold a trial to its limits. With several ranks, only the deadline applies."""
    if ranks == 1:
        if "hopeless" in trial:
            yield GivingUp(trial["hopeless"], folder)
        if "seconds" in trial:
            yield Pacing(trial["seconds"], monitor, folder)
    if "deadline" in trial:
        yield Deadline(trial["deadline"])


def ship_trial(compressed: Compressed, notes: list[str]) -> None:
    """Write a trial's files and its result. `notes` are the run's warnings."""
    run = compressed.run
    # The dense (uncompressed) model's file is exported on first use, so it is asked for only in the cases that need it.
    needs_dense = run.config.quant.size_budget is not None or not run.target.holds_graph
    with exporting():  # turns any exporter's error into a `ParingError`
        files = write_files(run, compressed.model, compressed.dense_file if needs_dense else None, compressed.outcomes)
    result = {
        "file": files.shipped.path.name,
        "steps": compressed.steps,
        "train_seconds": compressed.train_seconds,
        "history": compressed.history,
        "warnings": notes,
    }
    write_json(run.folder.path / RESULT, result)
