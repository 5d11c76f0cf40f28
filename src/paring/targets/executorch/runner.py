"""Running `model.pte` in ExecuTorch's runtime."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.axes import BATCH, Axes
from paring.graph.trees import Call
from paring.system.files import PlainData
from paring.targets.executorch.library import import_executorch, runtime_log_as_error
from paring.targets.graphs import Sizes
from paring.targets.runner import Feed, LayerCounts, Runner

METADATA_METHOD = "metadata"
"""The file's second method, which takes nothing and returns JSON."""


def batch_axis(named: dict[int, str]) -> int | None:
    """Return which of a tensor's named axes is the batch, if any."""
    return next((axis for axis, name in named.items() if name == BATCH), None)


class Program(Runner):
    """Runs the file's method `forward`. A batch that is larger than the file takes is run in pieces.

    The metadata's `interface` has the names of the `inputs` and of the `outputs`. Its `axes` has the dynamic axes of
    each input as {axis: name}, and `output_batch_axes` has each output's batch axis, or None. `one_at_a_time` says that
    the model itself runs only on a single sample.
    """

    def __init__(self, file: Path | bytes) -> None:
        import_executorch()
        from executorch.runtime import Runtime

        with runtime_log_as_error():
            self.program = Runtime.get().load_program(file)
            (text,) = self.program.load_method(METADATA_METHOD).execute([])
        self.metadata: PlainData = json.loads(text)
        interface = self.metadata["interface"]
        self.names = interface["inputs"]
        self.output_names = interface["outputs"]
        self.one_at_a_time = interface["one_at_a_time"]
        # JSON has turned the axes' numbers into strings.
        self.named_axes = [{int(axis): name for axis, name in named.items()} for named in interface["axes"]]
        self.output_batch_axes = interface["output_batch_axes"]

    @cached_property
    def method(self) -> Any:
        """The method `forward`. It is loaded only when needed, since XNNPACK then rearranges all its weights."""
        with runtime_log_as_error():
            return self.program.load_method("forward")

    def feed(self, *inputs: Tensor) -> Feed:
        # The runtime infers a tensor's layout from its strides. `contiguous()` may leave an unusual stride on an axis
        # of size 1, whereas this clone resets them all.
        tensors = [x.detach().cpu().clone(memory_format=torch.contiguous_format) for x in inputs]
        return dict(zip(self.names, tensors, strict=True))

    def run(self, feed: Feed) -> list[Any]:
        return list(self.method.execute(list(feed.values())))

    @cached_property
    def largest(self) -> Sizes:
        """The largest size that the file takes along each dynamic axis. For a batch that is fixed, it is 1."""
        signature = self.program.metadata("forward")  # it gives each input's shape with the largest sizes
        return {
            name: signature.input_tensor_meta(index).sizes()[axis]
            for index, named in enumerate(self.named_axes)
            for axis, name in named.items()
        }

    def _sizes_of(self, *inputs: Tensor) -> Sizes:
        """Return the size of these inputs along each dynamic axis."""
        return Axes(Call(*inputs), self.named_axes).sizes()

    def _outputs_of_piece(self, piece: list[Tensor]) -> list[Tensor]:
        """Run the file once, on one tensor for each input. Refuse them if they are larger than the file takes."""
        for name, size in self._sizes_of(*piece).items():
            if size > self.largest[name]:
                raise ParingError(
                    f"the file takes a {name} of at most {self.largest[name]}, not {size}; export.largest sets that"
                )
        with runtime_log_as_error():
            return super().outputs(*piece)

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        if BATCH not in self.largest:  # the model runs at one batch size only
            return self._outputs_of_piece(list(inputs))
        batch_axes = [batch_axis(named) for named in self.named_axes]
        samples = self._sizes_of(*inputs)[BATCH]
        outputs_by_piece = []
        for start in range(0, samples, self.largest[BATCH]):
            count = min(self.largest[BATCH], samples - start)
            piece = [
                x if axis is None else x.narrow(axis, start, count)  # an input without a batch axis is passed whole
                for x, axis in zip(inputs, batch_axes, strict=True)
            ]
            outputs_by_piece.append(self._outputs_of_piece(piece))
        return self._joined(outputs_by_piece)

    def _joined(self, outputs_by_piece: list[list[Tensor]]) -> list[Tensor]:
        """Return the outputs for a whole batch, given those for each piece of it."""
        parts_by_output = zip(*outputs_by_piece, strict=True)
        joined = []
        for parts, axis in zip(parts_by_output, self.output_batch_axes, strict=True):
            if axis is not None:
                joined.append(torch.cat(parts, axis))
            elif all(part.equal(parts[0]) for part in parts[1:]):  # a constant, such as a detector's anchors
                joined.append(parts[0])
            else:
                raise ParingError(
                    f"an output sums up the whole batch, but the file takes at most {self.largest[BATCH]} samples; "
                    "set export.latency_batch to the batch's size"
                )
        return joined

    def count_layers(self) -> LayerCounts:
        return dict(self.metadata["layers"])
