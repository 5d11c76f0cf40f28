"""Turning a metric of torchmetrics into statistics that add up over batches and ranks."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_sum

from paring.errors import ParingError, name_some
from paring.graph.trees import in_float32, map_tensors, on_device, tensor_list
from paring.records.summaries import Figures
from paring.scoring.scorer import as_statistics, mean_loss


@dataclass
class KeptSamples:
    """The statistics of a metric that needs all its samples at once, such as mAP, so that the samples are kept.

    Each entry of `pairs` holds predictions with their targets, or the matches between the two. Other scorers'
    statistics are a tensor of sums, so this class has the operations that callers use on such a tensor: `+`, `-`, `cpu`
    and `double`.
    """

    sums: Tensor
    pairs: list[Any]

    def __add__(self, other: "KeptSamples | float") -> "KeptSamples":
        if not isinstance(other, KeptSamples):  # the zero with which a sum starts
            return self
        return KeptSamples(self.sums + other.sums, self.pairs + other.pairs)

    __radd__ = __add__

    def __sub__(self, other: "KeptSamples") -> "KeptSamples":
        """Return these statistics without those of `other`, which must be one of the terms that were added up."""
        removed_ids = set(map(id, other.pairs))
        return KeptSamples(self.sums - other.sums, [pair for pair in self.pairs if id(pair) not in removed_ids])

    def cpu(self) -> "KeptSamples":
        return self

    double = cpu  # both return the statistics unchanged


class Measure:
    """Wraps a metric of torchmetrics. Its statistics always start with the summed loss and the count.

    The score is reported under `name`. If the metric gives a dict of results, `name` also picks one of them.
    """

    def __init__(self, metric: torchmetrics.Metric, name: str) -> None:
        self.metric = metric.clone().cpu()
        self.name = name
        nested_metrics = [nested for nested in self.metric.modules() if isinstance(nested, torchmetrics.Metric)]
        for nested in nested_metrics:
            nested.sync_on_compute = nested._to_sync = False  # the statistics are already summed over ranks
        self.metric.reset()
        # PSNR lists its `data_range` among its states, but that is a setting, which must not be summed.
        reductions = {state: reduce for state, reduce in metric._reductions.items() if state != "data_range"}
        self.empty_states = {state: getattr(self.metric, state) for state in reductions}
        # `nested_metrics` includes the metric itself. `dim_zero_sum` is the reduction of a state that is a sum.
        self.adds = len(nested_metrics) == 1 and {*reductions.values()} == {dim_zero_sum}
        """Whether the metric's states are sums of a fixed shape, with no other metric inside. If not, the samples must
        be kept. The method `statistics` sets it to False if a state changes its shape."""

    @torch.no_grad()
    def statistics(self, loss: float, count: int, prediction: Any, target: Any) -> Any:
        """Return a batch's statistics, given its mean `loss`: a tensor if the states add up, or else `KeptSamples`."""
        sums = as_statistics(loss * count if count else 0.0, count)
        pair = in_float32((prediction, target))
        if self.adds:
            # The metric runs on the predictions' device, so that only its sums are copied to the CPU.
            # If the pair holds no tensor, the device of `sums` is taken.
            device = next(iter(tensor_list(pair)), sums).device
            self.metric.to(device).reset()
            if count:
                self._update(*on_device(pair, device))
            states = [getattr(self.metric, name).cpu() for name in self.empty_states]
            self.adds = [state.shape for state in states] == [state.shape for state in self.empty_states.values()]
            if self.adds:
                return torch.cat([sums, *(state.flatten() for state in states)])
        return KeptSamples(sums, [map_tensors(lambda _, x: x.to("cpu", copy=True), pair)] if count else [])

    def _update(self, prediction: Any, target: Any) -> None:
        try:
            self.metric.update(prediction, target)
        except (RuntimeError, ValueError, TypeError, KeyError) as error:
            raise ParingError(f"{type(self.metric).__name__} refuses the predictions or targets: {error}") from error

    def scores(self, statistics: Any) -> Figures:
        """Load the statistics into the metric, and return what it computes from them, with the loss and the count."""
        scores = mean_loss(statistics.sums if isinstance(statistics, KeptSamples) else statistics)
        self.metric.cpu().reset()
        if isinstance(statistics, KeptSamples):
            for pair in statistics.pairs:
                self._update(*pair)
        else:
            # The flattened states follow the summed loss and the count.
            flat_states = statistics[2:].split([state.numel() for state in self.empty_states.values()])
            for (name, empty_state), flat_state in zip(self.empty_states.items(), flat_states, strict=True):
                setattr(self.metric, name, flat_state.reshape(empty_state.shape))
        with warnings.catch_warnings(action="ignore"):  # torchmetrics warns if `update` was never called
            value = self.metric.compute()
        if isinstance(value, dict):
            if self.name not in value:
                raise ParingError(f"the metric gives {name_some(value, 20)}; choose one of them as name=")
            value = value[self.name]
        if isinstance(self.metric, torchmetrics.MultioutputWrapper):  # this gives a value for each output
            value = value.float().mean()
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ParingError(f"{type(self.metric).__name__} must give one number; see its argument `average`")
        return scores | {self.name: float(value)}
