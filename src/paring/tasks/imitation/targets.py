"""Data whose targets are the dense model's outputs."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from paring.data.batches import WHOLE, Data, Shard
from paring.graph.calls import call, evaluating, without_tf32
from paring.graph.inputs import Batch
from paring.graph.layouts import faster_layout
from paring.graph.spool import Spool
from paring.graph.trees import Targets, in_float32, on_device
from paring.tasks.imitation.outputs import float_outputs, token_mask

# `sample` reads training batches until either limit is reached. They serve to estimate how large the outputs are.
_MOST_SAMPLES = 128
_MOST_VALUES = 1 << 23


class DenseOutputs(Data):
    """Wraps the data `inner`, and replaces its labels with the dense model's outputs.

    The targets of the validation and test splits are computed once, and stored in `kept`. Those for training are
    computed anew for each batch. A batch is (inputs, target). Most methods only pass the call on to `inner`.
    """

    def __init__(self, inner: Data, dense: nn.Module) -> None:
        # Take over every attribute that `Data` declares.
        for name in Data.__annotations__:
            setattr(self, name, getattr(inner, name))
        self.inner = inner
        self.dense = dense
        self.kept: dict[str, Spool[Any]] = {}
        self.unlabelled = {}  # every split has targets now
        faster_layout(dense, inner.example)  # moves `dense` to channels-last in place, where that is safe

    def sample(self) -> list[tuple[Any, Any]]:
        """Return the inputs of some training batches, each with the dense model's output, which is moved to the CPU."""
        pairs = []
        values = 0
        for inputs, _ in self.inner.calibration(seed=0, samples=_MOST_SAMPLES):
            output = on_device(self._output(inputs), "cpu")
            pairs.append((inputs, output))
            values += sum(y.numel() for y in float_outputs(output))
            if values > _MOST_VALUES:
                break
        return pairs

    def target_for(self, output: Any, batch: Batch) -> Any:
        """Return a batch's target: the dense model's floating-point outputs, and for texts also the mask of tokens."""
        tensors = float_outputs(output)
        mask = token_mask(batch[0])
        if mask is not None:
            tensors.append(mask)
        # `by_sample` says that the tensors may be split into samples along their first axis.
        return Targets(tensors, count=len(batch[1]), by_sample=True)

    def _output(self, inputs: Any) -> Any:
        with evaluating(self.dense), without_tf32():
            return call(self.dense, inputs)

    def _with_targets(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            with self.precision():  # the training's precision, such as autocast
                output = self._output(batch[0])
            yield batch[0], self.target_for(in_float32(output), batch)

    @property
    def as_read(self) -> Data:
        return self.inner  # the data with its original labels

    @property
    def has_classes(self) -> bool:
        return bool(self.classes) and self.task.get("metric") == "top_class"  # the metric for class scores

    @property
    def has_fixed_shapes(self) -> bool:
        return self.inner.has_fixed_shapes

    @property
    def example(self) -> Any:
        return self.inner.example

    @property
    def typical(self) -> Any:
        return self.inner.typical

    @property
    def tracing_input(self) -> Any:
        return self.inner.tracing_input

    def in_batches_of(self, size: int | None) -> Self:
        other = copy.copy(self)
        other.inner = self.inner.in_batches_of(size)
        other.kept = {}  # the stored targets are for batches of the old size
        return other

    def save_beside(self, folder: Path) -> None:
        self.inner.save_beside(folder)

    def is_as_recorded(self, fingerprint: str, settings: Mapping[str, Any]) -> bool:
        return self.inner.is_as_recorded(fingerprint, settings)

    def batch_count(self, split: str, world: int = 1) -> int:
        return self.inner.batch_count(split, world)

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        return self._with_targets(self.inner.training(seed, epoch, start, shard))

    def training_on(self, device: torch.device, seed: int, epoch: int, start: int, shard: Shard) -> Iterator[Batch]:
        self.dense.to(device)
        return self._with_targets(self.inner.training_on(device, seed, epoch, start, shard))

    def stop_feeding(self) -> None:
        self.inner.stop_feeding()

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """Return the inner data's batches as they are, since calibration reads no targets."""
        return self.inner.calibration(seed, samples, views)

    def validation_sample(self, samples: int) -> Iterator[Batch]:
        # Unless the inner data overrides this method, the sample is the start of the validation split. The stored
        # targets of that split can then be used. Any other sample needs its targets computed.
        if type(self.inner).validation_sample is Data.validation_sample:
            return super().validation_sample(samples)
        return ((x, self.target_for(self._output(x), (x, y))) for x, y in self.inner.validation_sample(samples))

    def evaluation(self, split: str) -> Iterator[Batch]:
        kept = self.kept.setdefault(split, Spool(()))  # a list that spills into a file when it grows large
        for index, batch in enumerate(self.inner.evaluation(split)):
            if index == len(kept):  # this batch is seen for the first time
                kept.append(on_device(self.target_for(self._output(batch[0]), batch), "cpu"))
            yield batch[0], kept[index]
