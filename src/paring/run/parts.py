"""Building the Lightning callbacks and loggers that a config names, and trying out the user's own classes.

A config names a class or a function of the user's by its import path, under the key `_target_`.
"""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from torch import nn

from paring.callbacks.base import CompressionCallback
from paring.callbacks.building import build_methods
from paring.config.plugins import goes_by_blocks, groups_without_block_solver
from paring.config.schema import Config
from paring.errors import ParingError, warn
from paring.reports.wandb_run import Tracker
from paring.run.storage.records import flatten
from paring.run.training.optimization import Optimization
from paring.system.files import PlainData
from paring.system.user_code import instantiate


@dataclass(eq=False)
class TrackerLogger(Logger):
    """A Lightning logger that passes what callbacks log on to the W&B run, or drops it if there is no such run."""

    tracker: Tracker
    name = version = ""  # Lightning requires every logger to have these

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.tracker.log_step({"step": step or 0, **metrics})

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        pass


def logger_for(config: Config, folder: Path, tracker: Tracker) -> Logger:
    """Build the logger that the config names.

    The CSV and TensorBoard loggers write to a new `version_N` folder each time a run starts, so a resume loses no rows.
    """
    settings = dict(config.logger)
    kind = settings.pop("kind")
    if kind in ("none", "wandb"):  # with "none", the tracker has no W&B run
        return TrackerLogger(tracker)
    if kind == "csv":
        return CSVLogger(folder, "csv")
    if kind == "tensorboard":
        if importlib.util.find_spec("tensorboard") is None:
            raise ParingError("logger=tensorboard needs the tensorboard extra: pip install '.[tensorboard]'")
        return TensorBoardLogger(folder, "tensorboard", default_hp_metric=False)
    logger = instantiate(settings, "logger", save_dir=str(folder))
    if not isinstance(logger, Logger):
        raise ParingError(f"logger._target_ gave a {type(logger).__name__}, not a Lightning logger")
    return logger


@contextmanager
def logging_to(logger: Logger, config: PlainData) -> Iterator[None]:
    """Log the config at the start, and at the end tell the logger whether the run succeeded."""
    status = "failed"
    logger.log_hyperparams(flatten(config))
    try:
        yield
        status = "success"
    finally:
        logger.finalize(status)


def own_callbacks(config: Config) -> list[Callback]:
    """Build the user's callbacks, and refuse those that a run cannot work with."""
    built = {name: instantiate(spec, f"callbacks.{name}") for name, spec in config.callbacks.items() if spec}
    for name, callback in built.items():
        if not isinstance(callback, Callback):
            raise ParingError(f"callbacks.{name} needs a _target_ that gives a Lightning callback")
        if isinstance(callback, GradientAccumulationScheduler):
            raise ParingError(
                f"callbacks.{name}: schedules need steps of one size; use trainer.accumulate_grad_batches"
            )
        if isinstance(callback, StochasticWeightAveraging):
            warn(f"callbacks.{name} does not resume exactly while it averages; ema=ema does")
        if isinstance(callback, CompressionCallback):
            raise ParingError(f"callbacks.{name} is a compression method; choose it with prune=custom or quant=custom")
    return list(built.values())


def try_parts(config: Config) -> None:
    """Build what the config names by `_target_`, so that a mistake shows before the baseline is trained."""
    # A large model that is compressed one block at a time may be quantized by the method's own solver, with no
    # callback. There is then no callback to try.
    if goes_by_blocks(config) and "quant" not in groups_without_block_solver(config):
        config = config.changed(quant={"kind": "none"})
    build_methods(config)
    optimization = Optimization.of(config)
    if optimization.optimizer or optimization.scheduler:
        # Any parameters and any length of training will do, since the results are thrown away.
        optimizer = optimization.optimizer_for(nn.Linear(2, 2).parameters())
        optimization.schedule_for(optimizer, steps=100, epochs=10)
    own_callbacks(config)  # called only for the errors that it raises
