"""The `RunContext`, which holds what every stage of a run works with.

A run is one job of compression. Its target is the runtime that it exports for, and the target's backend writes and runs
the exported files. Its task, such as classification, has a `handler` with the code that is particular to that task.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from paring.config.plugins import target_of
from paring.config.schema import Config, PluginConfig
from paring.graph.devices import main_device
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.layers.checkpoints import InputRecord
from paring.plugins.target import Target
from paring.plugins.task import Task
from paring.reports.terminal import Bars
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.workload import Workload
from paring.scoring.scorer import Scorer
from paring.targets.artifact import Answer, only_graph
from paring.targets.backend import Backend, backend_of
from paring.tasks.choice import scorer_for, settings_of


def backend_for(config: Config, answer: Answer = only_graph) -> Backend:
    """Return the backend, which writes and runs the files of the config's target, for the config's number format.

    `answer` computes the model's output from its exported graphs. By default it runs the only one.
    """
    return backend_of(target_of(config), config.quant.format or "int", answer)


@dataclass(frozen=True, kw_only=True)
class RunContext(Workload):
    """A run's workload, which is its data, task and model, together with its record, folder, bars and backend."""

    record: Record  # the job as it was asked for
    folder: RunFolder
    bars: Bars  # shows progress
    backend: Backend

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def device(self) -> torch.device:
        return main_device(self.config.trainer)

    @property
    def task(self) -> Task:
        return self.handler.task

    @property
    def target(self) -> Target:
        return self.backend.target

    @property
    def scratch(self) -> Path:
        """Return the cache's folder, which also takes temporary files."""
        return Path(self.config.cache_dir)

    @property
    def task_settings(self) -> PluginConfig:
        """Return the config's section for the task, completed with what the data says about it."""
        return settings_of(self.task, self.config, self.data)

    @property
    def imitates(self) -> bool:
        """Return whether the dense model's outputs stand in for labels."""
        return self.task.imitates or bool(self.data.task.get("unlabelled"))

    def with_config(self, **values: Any) -> Self:
        """Return the same context with other values for these keys of the config."""
        return replace(self, record=replace(self.record, config=self.config.changed(**values)))

    def scorer(self, *, training: bool = False) -> Scorer:
        """Return the loss and the metric. Label smoothing applies in `training` only.

        A scorer that the user has passed in Python, `own_scorer`, takes the place of the task's.
        """
        smoothing = self.config.optim.label_smoothing if training else 0.0
        return self.own_scorer or scorer_for(self.task_settings, self.data.classes, smoothing)

    def place(self, model: nn.Module) -> None:
        """Move `model` to the run's device, and give it the memory layout in which it runs faster."""
        faster_layout(model.to(self.device), self.data.example)

    def sample(self, model: nn.Module, size: int) -> Inputs:
        """Return a typical batch of `size` samples."""
        return self.handler.resized(model, self.data.typical, size)

    def metadata(self) -> InputRecord:
        """Return the metadata for an exported file: its classes, preprocessing and task, but no code to import."""
        task = self.handler.described(self.task_settings, self.data)
        return InputRecord(classes=self.data.classes, preprocessing=self.data.preprocessing, task=task)
