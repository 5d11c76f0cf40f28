"""The callback that keeps a fit's history and shows its progress."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from paring.callbacks.lengths import steps_per_epoch
from paring.layers.accounts import masked_share
from paring.records.summaries import Figures, History
from paring.reports.terminal import Bars, say
from paring.system.files import PlainData


@dataclass(eq=False)
class Monitor(Callback):
    """Logs the scores at intervals of `every` steps and after each validation, and keeps them in `history`.

    `seconds` is the time spent on training steps and on loading their batches. It leaves out validation and saving.
    """

    label: str
    bars: Bars
    every: int
    history: History = field(default_factory=list)
    seconds: float = 0.0

    def restart_clock(self) -> None:
        """Set `mark`, the moment from which the next batch's time is counted."""
        self.mark = time.perf_counter()

    def _record(self, trainer: Trainer, values: Figures) -> None:
        """Add these values to the history at the current step, and log them."""
        self.history.append({"step": trainer.global_step, **values})
        if trainer.logger is not None:
            trainer.logger.log_metrics(values, trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.total = int(trainer.estimated_stepping_batches)
        self.step = trainer.global_step
        self.restart_clock()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # The learning rate is read now, since the scheduler may have changed it by the time the batch ends.
        self.rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        step = trainer.global_step
        if step > self.step:  # the optimizer has stepped, and has not only accumulated a batch
            self.step = step
            if step % self.every == 0 or step in (1, self.total):
                values = {**pl_module.step_scores(outputs, batch), "sparsity": masked_share(pl_module), "lr": self.rate}
                self._record(trainer, {f"train/{key}": value for key, value in values.items()})
            self.bars(self.label, step, self.total)
        self.seconds += time.perf_counter() - self.mark
        self.restart_clock()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            values = {key: float(value) for key, value in trainer.callback_metrics.items() if key.startswith("val/")}
            epoch = trainer.current_epoch + 1
            self._record(trainer, {**values, "epoch": epoch})
            if trainer.is_global_zero:
                epochs = math.ceil(self.total / steps_per_epoch(trainer))
                metric = pl_module.task.metric
                score = metric.shown(values[f"val/{metric.name}"])
                say(f"{self.label}, epoch {epoch}/{epochs}: validation {metric.title} {score}")
        self.restart_clock()

    def state_dict(self) -> PlainData:
        return {"history": self.history, "seconds": self.seconds}

    def load_state_dict(self, state_dict: PlainData) -> None:
        self.history = state_dict["history"]
        self.seconds = state_dict["seconds"]
