"""What every stage of a run works with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from paring.config.schema import Config
from paring.data.batches import Data
from paring.layers.checkpoints import InputRecord
from paring.reports.terminal import Bars
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.training.trainer import main_device
from paring.run.workload import Builder
from paring.scoring.scorer import Scorer
from paring.targets.choice import target_named
from paring.targets.target import Target
from paring.tasks.choice import build_task

_LIVE = ("parts", "criterion", "decode", "loss")  # settings that hold objects, or name code


def task_settings(config: Config, data: Data) -> dict[str, Any]:
    """Return the config's task settings, completed by what the data shows."""
    if config["task"]["kind"] == "custom" or data.task["kind"] == "custom":
        return {**config["task"], "kind": "custom"}
    return {**data.task, **{key: value for key, value in config["task"].items() if value not in (None, "auto")}}


def target_of(config: Config) -> Target:
    return target_named(config["target"], config["quant"].get("format", "int"))


@dataclass(frozen=True)
class Job:
    record: Record
    folder: RunFolder
    bars: Bars
    data: Data
    build: Builder
    own_task: Scorer | None = None

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def device(self) -> torch.device:
        return main_device(self.config["trainer"])

    @property
    def target(self) -> Target:
        return target_of(self.config)

    @property
    def scratch(self) -> Path:
        return Path(self.config["cache_dir"])

    def task(self, *, training: bool = False) -> Scorer:
        """Return the task. Label smoothing applies in `training` only."""
        smoothing = self.config["optim"]["label_smoothing"] if training else 0.0
        return self.own_task or build_task(task_settings(self.config, self.data), self.data.classes, smoothing)

    def metadata(self) -> InputRecord:
        """Return what an exported file says of itself. It never names code."""
        record = InputRecord(classes=self.data.classes, preprocessing=self.data.preprocessing)
        if (settings := task_settings(self.config, self.data)) != {"kind": "classification"}:
            plain = {key: value for key, value in settings.items() if key not in _LIVE}
            record["task"] = {"kind": "custom"} if settings["kind"] == "custom" else plain
        return record
