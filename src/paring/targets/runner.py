"""The interface through which an exported file, which holds one graph, is run in any runtime."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from paring.graph.trees import NamedTensors, tensor_list
from paring.system.files import PlainData

LayerCounts = dict[str, int]
"""How many layers run on integers and how many on floats, as `integer_layers` and `float_layers`."""
Feed = dict[str, Any]
"""The inputs of one run by their names, in the form that the runtime takes."""


class Runner(ABC):
    """An exported graph that is open in a runtime.

    A subclass defines `run`. It sets `names` to the names of the graph's inputs, and `output_names` to the names of its
    outputs.
    """

    names: list[str]
    output_names: list[str]
    one_at_a_time = False
    """Whether the graph takes a batch of one sample only."""
    keeps_samples_apart = False
    """Whether the first axis of every input and output is the batch, and may have any size."""
    metadata: PlainData
    """The metadata that the graph was written with. The backend sets it for a model of several graphs."""

    @abstractmethod
    def run(self, feed: Feed) -> list[Any]:
        """Run the graph on a `feed`, which by default holds NumPy arrays, and return the outputs in order."""

    def count_layers(self) -> LayerCounts:
        """Return the numbers of `integer_layers` and `float_layers`, or nothing if the runtime does not report them."""
        return {}

    def feed(self, *inputs: Tensor) -> Feed:
        """Return the input tensors as `run` takes them."""
        return {name: x.detach().cpu().contiguous().numpy() for name, x in zip(self.names, inputs, strict=True)}

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        """Return the output tensors in order, for input tensors in order."""
        return [torch.as_tensor(array) for array in self.run(self.feed(*inputs))]

    def predict(self, inputs: Any) -> NamedTensors:
        """Return every output by its name, for inputs as the model takes them."""
        if isinstance(inputs, Tensor) and self.one_at_a_time:
            # Run each sample alone, and then join the samples' results for each output.
            by_sample = map(self.outputs, inputs.split(1))
            outputs = [torch.cat(parts) for parts in zip(*by_sample, strict=True)]
        else:
            outputs = self.outputs(*tensor_list(inputs))
        return dict(zip(self.output_names, outputs, strict=True))

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Return the first output."""
        return self.outputs(*inputs)[0]
