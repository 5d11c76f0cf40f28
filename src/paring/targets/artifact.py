"""Opening and running the exported files of one model, which together are called an artifact.

A target is the runtime that the files are for. A model is exported as one graph or as several, each in a file of its
own. A `Runner` is one such file, open in its runtime.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.graph.spool import Spool
from paring.graph.trees import on_device, tensor_list
from paring.records.summaries import Figures, KernelRow
from paring.system.files import PlainData
from paring.system.progress import Progress
from paring.targets.runner import LayerCounts, Runner

Answer = Callable[[Mapping[str, Runner], Any], Any]
"""A function that takes a runner for each of a model's graphs and a batch of inputs, and returns the model's output."""

_CACHED_VALUES = 200_000  # the input values that each thread is given at a time, which is about one 224x224 image


def only_graph(runners: Mapping[str, Runner], inputs: Any) -> Any:
    """Return the output of a model that is a single graph. This is the default `Answer`."""
    return runners["model"].predict(inputs)


@dataclass(frozen=True)
class Split:
    """Samples to run an artifact on. `batches` gives their inputs and targets anew at each call."""

    name: str
    batches: Callable[[], Iterable[tuple[Any, Any]]]
    keeps_outputs: bool = True
    """False where the outputs are too many to keep, as a language model's logits are."""
    divisible: bool = True
    """False where a sample's result depends on the others of its batch."""
    scratch: Path | None = None  # the folder for the kept outputs that do not fit in memory
    progress: Progress | None = None


@dataclass
class Written:
    """What was measured and chosen while a graph's file was written."""

    figures: Figures = field(default_factory=dict)
    kernels: list[KernelRow] = field(default_factory=list)
    details: PlainData = field(default_factory=dict)
    """Whatever else the target's notes and documents need to know of the file. The summary keeps it."""
    graph_shapes: list[list[int]] | None = None
    """For a file that is replayed from a CUDA graph, the shape of each input in that graph."""


@dataclass
class _Outputs:
    """The outputs for each batch of a split, which are computed again in each pass over them."""

    split: Split
    predict: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        for inputs, _ in self.split.batches():
            yield on_device(self.predict(inputs), "cpu")


class Artifact:
    """Runs the exported files of one model.

    `files` has a path for each graph, which `open_graph` opens. `answer` computes the model's output from those graphs.
    """

    def __init__(self, files: Mapping[str, Path], open_graph: Callable[[Path], Runner], answer: Answer) -> None:
        self.files = dict(files)
        self.open_graph = open_graph
        self.answer = answer
        self.written = Written()
        self.kept: dict[str, Any] = {}  # the outputs for each split that has been run, by the split's name

    @property
    def path(self) -> Path:
        """The first graph's file."""
        return next(iter(self.files.values()))

    @property
    def size(self) -> int:
        """The bytes of all the files."""
        return sum(path.stat().st_size for path in self.files.values())

    def size_figures(self) -> Figures:
        """Return the files' size in bytes, and their size when zipped for a download."""
        zipped = sum(len(zlib.compress(path.read_bytes())) for path in self.files.values())
        return {"bytes": self.size, "zipped_bytes": zipped}

    @cached_property
    def runners(self) -> dict[str, Runner]:
        return {name: self.open_graph(path) for name, path in self.files.items()}

    def predict(self, inputs: Any) -> Any:
        """Return the model's output for a batch of inputs."""
        return self.answer(self.runners, inputs)

    def _predict_in_pieces(self, inputs: Any) -> Any:
        """Run a large batch a few samples at a time, so that they stay in the processor's cache."""
        is_one_tensor_and_graph = isinstance(inputs, Tensor) and self.answer is only_graph
        # Splitting the batch is safe only if no sample's result depends on the other samples.
        if not is_one_tensor_and_graph or not self.runners["model"].keeps_samples_apart:
            return self.predict(inputs)
        samples_per_piece = max(_CACHED_VALUES * torch.get_num_threads() // inputs[0].numel(), 1)
        pieces = [self.predict(piece) for piece in inputs.split(samples_per_piece)]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def run(self, split: Split) -> Any:
        """Return the outputs for each batch of a split. If the split `keeps_outputs`, they are computed only once."""
        if split.name not in self.kept:
            self.kept[split.name] = self._outputs(split)
        return self.kept[split.name]

    def _outputs(self, split: Split) -> Any:
        """Return the outputs for each batch: stored, or else computed anew in each pass over them."""
        outputs = _Outputs(split, self._predict_in_pieces if split.divisible else self.predict)
        # A `Spool` runs through the outputs once, and stores them in memory or on disk for any number of passes.
        return Spool(outputs, split.scratch) if split.keeps_outputs else outputs

    def sample_answers(self) -> dict[str, str]:
        """Return a few prompts with the model's answer to each, if it is a model that takes prompts."""
        return {}

    def description(self, example: Any) -> PlainData:
        """Return the names, shapes and types of the inputs and outputs, given `example` inputs of the first graph."""
        runner = next(iter(self.runners.values()))
        inputs = dict(zip(runner.names, tensor_list(example), strict=False))
        return {
            "inputs": {name: list(x.shape) for name, x in inputs.items()},
            "types": {name: str(x.dtype).removeprefix("torch.") for name, x in inputs.items()},
            "outputs": {name: list(y.shape) for name, y in runner.predict(example).items()},
        }

    def count_layers(self) -> LayerCounts:
        """Return how many layers run on integers and how many on floats, in all the graphs."""
        counts: Counter[str] = Counter()
        for runner in self.runners.values():
            counts.update(runner.count_layers())
        return dict(counts)
