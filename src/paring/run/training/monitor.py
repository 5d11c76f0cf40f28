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

    `label` names the training, such as "Compression", on its progress bar and in the lines that it prints.
    `seconds` is the time spent on training steps and on loading their batches. It leaves out validation and saving.
    """

    label: str
    bars: Bars
    every: int
    history: History = field(default_factory=list)
    seconds: float = 0.0

    def restart_clock(self) -> None:
        """Count the next batch's time from this moment on."""
        self.counted_until = time.perf_counter()

    def _record(self, trainer: Trainer, values: Figures) -> None:
        """Add these values to the history at the current step, and log them."""
        self.history.append({"step": trainer.global_step, **values})
        if trainer.logger is not None:
            trainer.logger.log_metrics(values, trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.total = int(trainer.estimated_stepping_batches)
        self.last_step = trainer.global_step
        self.restart_clock()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # The learning rate is read now, since the scheduler may have changed it by the time the batch ends.
        self.learning_rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        """Log the scores if they are due, advance the progress bar, and add the batch's time to `seconds`."""
        step = trainer.global_step
        if step > self.last_step:  # the optimizer has stepped, and has not only accumulated a batch
            self.last_step = step
            if step % self.every == 0 or step in (1, self.total):
                values = {
                    **pl_module.step_scores(outputs, batch),
                    "sparsity": masked_share(pl_module),
                    "lr": self.learning_rate,
                }
                self._record(trainer, {f"train/{key}": value for key, value in values.items()})
            self.bars(self.label, step, self.total)
        self.seconds += time.perf_counter() - self.counted_until
        self.restart_clock()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Log and print the validation scores, except after Lightning's sanity check."""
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
