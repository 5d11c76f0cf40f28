"""How a target's files are written, opened, scored and timed.

A target is a runtime, such as ONNX Runtime on a CPU. A `Graph` is a model with an example input, ready to be exported
as one file. A `Runner` is one such file, open in the runtime, and an `Artifact` is all the files of one model.

The "dense" model is the uncompressed one, with which the compressed model is compared. A "packed" file is a smaller
copy of a file, which leaves out zeros and stores each weight in only the bits that it needs.
"""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from paring.config.schema import PluginConfig
from paring.errors import WrongFileError
from paring.graph.calls import call
from paring.graph.inputs import Inputs
from paring.graph.trees import tensor_list
from paring.layers.accounts import compressed_share, describe_layers, skipped_layers, zero_share
from paring.layers.macs import layer_macs
from paring.layers.recipe import recipe_of
from paring.plugins.target import Target
from paring.records.summaries import Figures, LayerRow
from paring.system.digests import cache_key
from paring.system.files import PlainData, write_bytes
from paring.system.progress import Progress
from paring.system.user_code import import_callable
from paring.targets.agreement import disagreement, export_error
from paring.targets.artifact import Answer, Artifact, Split, Written, only_graph
from paring.targets.clock import Clock
from paring.targets.graphs import Graph, Graphs
from paring.targets.runner import Runner
from paring.targets.timing import Timing, in_turns


@dataclass
class Account:
    """What the methods have done to a model, as its summary lists it."""

    layers: list[LayerRow]
    coverage: Any  # the shares of the weights that are pruned, quantized and zero
    skipped: list[Any]  # the layers that a method has left alone
    remarks: list[Any]  # notes on the layers for which a method has departed from its settings


def _combined(written: Sequence[Written], graphs: Graphs) -> Written:
    """Return the figures of several graphs' files: the error of the worst, and the sparsity of all their weights."""
    worst = max(written, key=lambda one: one.figures["error"] / one.figures["explained_error"])
    counts = [sum(layer.raw_weight.numel() for layer in graph.layers.values()) for graph in graphs.values()]
    zeros = sum(one.figures["sparsity"] * count for one, count in zip(written, counts, strict=True))
    return replace(worst, figures=worst.figures | {"sparsity": zeros / max(sum(counts), 1)})


class Backend:
    """Writes, opens, scores and times the files of one target.

    A subclass needs to define only `serialized`, `open_graph` and `metadata`. A model of several graphs gets a file for
    each graph. `format` is the run's `quant.format`. `answer` is the task's function that runs the graphs on a batch
    and returns the model's output.
    """

    def __init__(self, target: Target, format: str = "int", answer: Answer = only_graph) -> None:
        self.target = target
        self.format = format
        self.answer = answer

    def serialized(self, graph: Graph) -> bytes:
        """Return the content of a file that computes `graph.model` and holds `graph.options.metadata`."""
        raise NotImplementedError

    def open_graph(self, path: Path, *, threads: int | None = None) -> Runner:
        """Open a file in the runtime."""
        raise NotImplementedError

    def metadata(self, path: Path) -> PlainData:
        """Return the metadata that the file was written with."""
        raise NotImplementedError

    @property
    def runs_in(self) -> str:
        """What runs the file on this machine: the target's own runtime, or one that stands in for it."""
        return self.target.title

    @property
    def runs_in_own_runtime(self) -> bool:
        """Whether the target's own runtime runs the file on this machine."""
        return self.runs_in == self.target.title

    def require_runtime(self) -> None:
        """Refuse a run before any work if a package that it needs is not installed."""

    def warm_up(self) -> None:
        """Do the slow setup that every job of a sweep needs, once, in the process that the jobs are forked from."""

    def limitation(self) -> str | None:
        """Return a message on what this machine cannot measure of the file, or None. It is shown before any work."""
        return None

    def machine(self) -> str | None:
        """Return the hardware that a file written here is made for, if it depends on any."""
        return None

    def require_writable(self, model: nn.Module, quant: PluginConfig) -> None:
        """Refuse, before any training, a model whose quantization grids the file cannot hold."""

    def write_graph(self, graph: Graph, path: Path) -> Written:
        """Write a graph's file. Raise, and write nothing, if it does not agree with the model on real samples."""
        content = self.serialized(graph)
        with tempfile.TemporaryDirectory() as scratch:
            unchecked = Path(scratch, path.name)
            unchecked.write_bytes(content)
            samples = graph.options.samples or [graph.example]
            # `explained` is the largest error that rounding can explain.
            error, explained = export_error(graph.model, self.open_graph(unchecked), samples)
        if error > explained:
            raise WrongFileError(f"the file {disagreement(error, explained)}")
        write_bytes(path, content)
        return Written(
            {"error": error, "explained_error": explained, "sparsity": zero_share(describe_layers(graph.model))}
        )

    def write(self, graphs: Graphs, folder: Path) -> Artifact:
        """Write and check a file for each graph."""
        artifact = self.open({name: folder / self.target.file_for(name) for name in graphs})
        written = [self.write_graph(graphs[name], path) for name, path in artifact.files.items()]
        artifact.written = written[0] if len(graphs) == 1 else _combined(written, graphs)
        return artifact

    def write_dense(self, graphs: Graphs, cache: Path, identity: Callable[[], object]) -> Artifact:
        """Write the dense model's files into the `cache` folder, unless they are there already.

        `identity` returns data that tell this model from other models, for the cache's key.
        """
        key = identity(), self.machine(), self.dense_form
        files = {name: cache / self.target.file_for(f"dense-{cache_key(key, name)}") for name in graphs}
        for name, path in files.items():
            if not path.exists():
                self.write_dense_graph(graphs[name], path)
            path.touch()  # marks it as used, since the cache evicts the files that have been unused for longest
        return self.open(files)

    @property
    def dense_form(self) -> str:
        """The part of the cache's key that names the kind of file. Targets with the same value share a dense file."""
        return self.target.name

    def write_dense_graph(self, graph: Graph, path: Path) -> None:
        """Write one graph of the dense model."""
        self.write_graph(graph, path)

    def write_packed(self, path: Path, example: Inputs, least_saving: float) -> Path | None:
        """Write a smaller copy of the file that gives the same outputs, and return its path.

        Return None if the target has no packed form, or if it would save less than the share `least_saving`.
        """
        return None

    def packing_overhead(self, layers: int, widths: int) -> int:
        """Return the bytes that a packed file needs besides its weights.

        `layers` is the number of packed layers, and `widths` is the number of different bit widths among them.
        """
        return 0

    def open(self, files: Mapping[str, Path], *, threads: int | None = None) -> Artifact:
        """Return the artifact of these files. Each is opened when it is first run."""
        open_graph = partial(self.open_graph, threads=threads)
        return Artifact(files, open_graph if len(files) == 1 else partial(self._with_metadata, open_graph), self.answer)

    def _with_metadata(self, open_graph: Callable[[Path], Runner], path: Path) -> Runner:
        """Open one of several graphs, and give it its metadata, from which the task's `answer` learns how to run it."""
        runner = open_graph(path)
        runner.metadata = self.metadata(path)
        return runner

    def open_file(self, path: Path) -> Artifact:
        """Return the artifact that this file belongs to. If it has several graphs, their files lie side by side."""
        # The metadata lists the graphs' names. Without that list, the file is the only graph, which is called "model".
        names = self.metadata(path).get("graphs")
        if names is None:
            return self.open({"model": path})
        return self.open({name: path.with_name(Path(self.target.file_for(name)).name) for name in names})

    def outputs(self, split: Split, dense: Artifact, *others: Artifact) -> list[Iterable[Any]]:
        """Return each artifact's outputs, in a form that the task can score and compare with those of `dense`."""
        return [artifact.run(split) for artifact in (dense, *others)]

    def simulated_outputs(self, split: Split, model: nn.Module, file: Artifact) -> tuple[Iterable[Any], Iterable[Any]]:
        """Return the outputs of the model as training simulates it, and those of its file to compare them with."""
        return (call(model, inputs) for inputs, _ in split.batches()), file.run(split)

    def account(self, model: nn.Module, shipped: Artifact) -> Account:
        """Return what the methods have done to the model, for its summary."""
        remarks = recipe_of(model).get("remarks", [])
        return Account(describe_layers(model), compressed_share(model), skipped_layers(model), remarks)

    def macs(self, model: nn.Module, example: Inputs, artifact: Artifact) -> int:
        """Return the multiply-accumulates of one sample."""
        _by_layer, total = layer_macs(model, example)
        return total

    def time(
        self, artifacts: Sequence[Artifact], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None
    ) -> list[Timing] | None:
        """Time the artifacts on `batch`, alternately, for about `seconds` in all.

        Return a timing for each, or None if this machine cannot time them.
        """
        calls = []
        open_graph = partial(self.open_to_time, threads=threads)
        for artifact in artifacts:
            if self.answer is only_graph:  # time the runtime alone, without the conversions from and to torch
                runner = open_graph(artifact.path)
                calls.append(partial(runner.run, runner.feed(*tensor_list(batch))))
            else:
                runners = {name: self._with_metadata(open_graph, path) for name, path in artifact.files.items()}
                calls.append(partial(self.answer, runners, batch))
        return in_turns(calls, seconds)

    def open_to_time(self, path: Path, threads: int) -> Runner:
        """Open a file in the runtime that times it on this machine."""
        return self.open_graph(path, threads=threads)

    def clock(self, threads: int, cache: Path | None) -> Clock | None:
        """Return a clock that times single layers in this runtime, or None if the target has none.

        The clock keeps its measurements in the folder `cache`.
        """
        return None

    def load_cost(self, path: Path) -> Figures:
        """Return the `load_bytes` and `load_ms` of opening the file in a fresh process, if they can be measured."""
        return {}


def backend_of(target: Target, format: str = "int", answer: Answer = only_graph) -> Backend:
    """Import the target's backend, and return an instance of it."""
    backend_class = import_callable(target.backend, "target") if isinstance(target.backend, str) else target.backend
    return backend_class(target, format, answer)  # type: ignore[no-any-return]
