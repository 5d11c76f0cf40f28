"""A metric of torchmetrics as statistics that add up over batches and ranks."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_sum

from paring.errors import NothingScoredError, ParingError, name_some
from paring.trees import map_tensors


@dataclass
class Kept:
    """The statistics of a metric that needs all its samples at once, such as mAP."""

    sums: Tensor
    pairs: list[tuple[Any, Any]] = field(default_factory=list)

    def __add__(self, other: "Kept | float") -> "Kept":
        return Kept(self.sums + other.sums, self.pairs + other.pairs) if isinstance(other, Kept) else self

    __radd__ = __add__

    def __sub__(self, other: "Kept") -> "Kept":
        gone = set(map(id, other.pairs))
        return Kept(self.sums - other.sums, [pair for pair in self.pairs if id(pair) not in gone])

    def cpu(self) -> "Kept":
        return self

    double = cpu


class Measure:
    """Statistics start with the summed loss and the count. `key` picks one of the metric's several results."""

    def __init__(self, metric: torchmetrics.Metric, key: str | None = None) -> None:
        self.metric, self.key = metric.clone().cpu(), key
        self.metric.sync_on_compute = self.metric._to_sync = False  # the statistics are added up over ranks already
        self.metric.reset()
        reductions = {name: reduce for name, reduce in metric._reductions.items() if name != "data_range"}
        self.states = {name: getattr(self.metric, name) for name in reductions}
        self.adds = all(reduce is dim_zero_sum for reduce in reductions.values())

    def statistics(self, loss: float, count: int, prediction: Any, target: Any) -> Any:
        sums = torch.tensor([loss * count if count else 0.0, count], dtype=torch.float64)
        pair = map_tensors(
            lambda _, x: (x.float() if x.is_floating_point() else x).detach().cpu(), (prediction, target)
        )
        if not self.adds:
            return Kept(sums, [map_tensors(lambda _, x: x.clone(), pair)] if count else [])
        self.metric.reset()
        if count:
            self._update(*pair)
        return torch.cat([sums, *(getattr(self.metric, name).flatten().double() for name in self.states)])

    def _update(self, prediction: Any, target: Any) -> None:
        try:
            self.metric.update(prediction, target)
        except (RuntimeError, ValueError, TypeError, KeyError) as error:
            raise ParingError(f"{type(self.metric).__name__} refuses the predictions or targets: {error}") from error

    def result(self, statistics: Any) -> Any:
        self.metric.reset()
        if isinstance(statistics, Kept):
            for pair in statistics.pairs:
                self._update(*pair)
        else:
            parts = statistics[2:].split([state.numel() for state in self.states.values()])
            for (name, state), part in zip(self.states.items(), parts, strict=True):
                setattr(self.metric, name, part.reshape(state.shape))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that nothing has been through `update`
            return self.metric.compute()

    def scores(self, name: str, statistics: Any) -> dict[str, float]:
        loss, count = (statistics.sums if isinstance(statistics, Kept) else statistics)[:2].tolist()
        if count < 0.5:
            raise NothingScoredError("the data has no position with a label")
        if isinstance(value := self.result(statistics), dict):
            if self.key not in value:
                raise ParingError(f"the metric gives {name_some(value, 20)}; choose one of them as name=")
            value = value[self.key]
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ParingError(f"{type(self.metric).__name__} must give one number; see its argument `average`")
        return {"loss": loss / count, "count": count, name: float(value)}
