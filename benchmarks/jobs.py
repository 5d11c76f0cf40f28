"""Opening the job that a command line describes, without running it, and classifying its data."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars
from paring.run.context import RunContext
from paring.run.start import open_run
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.workload import from_config


def job_for(overrides: list[str], folder: Path = Path("outputs")) -> RunContext:
    record = Record("train", config_for(Request("train", overrides)), overrides)
    return open_run(record, RunFolder(folder), Bars(enabled=False), from_config)


@torch.no_grad()
def predictions(predict: Callable[[Tensor], Tensor], batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the predicted and the true class of each sample."""
    pairs = [(predict(inputs).argmax(1).cpu(), labels) for inputs, labels in batches]
    predicted, true = zip(*pairs, strict=True)
    return torch.cat(predicted), torch.cat(true)
