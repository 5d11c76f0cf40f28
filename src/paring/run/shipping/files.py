"""Writing a run's files: the one that ships, its packed twin, and the dense one that they are measured against."""

import math
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from paring.calibration.blockwise.outcomes import BlockOutcomes
from paring.errors import HopelessError, ParingError, ParingWarning, WrongFileError, warn
from paring.graph.calls import probe
from paring.graph.spool import Spool
from paring.graph.trees import tensor_list
from paring.layers.adoption import make_compressible
from paring.layers.checkpoints import PackedModel
from paring.records.summaries import Figures
from paring.run.baseline import model_identity
from paring.run.context import RunContext
from paring.run.storage.code_identity import code_of
from paring.run.stored import unpacked
from paring.system.manifest import Manifest
from paring.system.seeding import kept_generators
from paring.targets.artifact import Artifact
from paring.targets.graphs import ExportOptions, Graphs

_BUDGET_WIDTHS = 7  # the number of bit widths that a size budget chooses among
_CHECKED_SAMPLES = 128  # of the validation split, on which a file must agree with its model
_MOST_LOAD_RATIO = 1.5  # times the plain file's memory, for the packed one to ship in its place
LEAST_SAVING = 0.1  # of the plain file's bytes, for a packed twin to be worth writing


def _export_options(run: RunContext, samples: int) -> ExportOptions:
    """Return the options that the config and the data give, for a file that is checked on so many samples."""
    data, settings = run.data, run.config.export
    metadata = run.metadata()
    if "defined_by" in data.preprocessing:  # the name of the user's class means nothing to the file's reader
        metadata["preprocessing"] = {}
    options = ExportOptions(
        metadata={**metadata, "target": run.target.name},
        dynamic_axes=settings.dynamic_axes,
        input_names=data.input_names,
        suppression=data.task.get("suppression"),
        samples=Spool(inputs for inputs, _ in data.validation_sample(samples)) if samples else (),
        weight_storage=settings.weight_storage,
        batch_size=settings.latency_batch,
        progress=run.bars,
    )
    if options.dynamic_axes is not None or not any(data.dynamic_axes):
        return options
    by_position = {str(index): axes for index, axes in enumerate(data.dynamic_axes)}
    return replace(options, dynamic_axes=by_position, largest=data.largest, usual=data.usual_sizes())


def graphs_of(run: RunContext, model: nn.Module, samples: int = _CHECKED_SAMPLES) -> Graphs:
    """Return the task's graphs of a model. If there are several, each file names them all."""
    graphs = run.handler.graphs(run.config, run.data, model, _export_options(run, samples))
    if list(graphs) != ["model"]:
        for graph in graphs.values():
            graph.options = replace(graph.options, metadata={**graph.options.metadata, "graphs": list(graphs)})
    return graphs


def dense_artifact(run: RunContext, dense: nn.Module) -> Artifact:
    """Export the dense model into the cache, unless it is there."""
    graphs = graphs_of(run, dense)

    def identity() -> list[object]:
        """Return all that affects the file, for its name in the cache."""
        graph = next(iter(graphs.values()))
        statistics = [float(buffer.double().sum()) for buffer in dense.buffers()]
        if run.config.model.kind == "given":  # a class in a notebook has no file whose edits would show
            statistics += probe(graph.model, graph.example).flatten()[:1000].tolist()
        shapes = [list(tensor.shape) for tensor in tensor_list(graph.example)]
        form = [run.metadata(), graph.options.dynamic_axes, graph.options.largest, graph.options.input_names]
        code = code_of({"plugins": run.config.plugins})
        return [model_identity(run.config, dense), statistics, shapes, form, run.data.fingerprint, code]

    return run.backend.write_dense(graphs, run.scratch, identity)


def _budget_bytes(budget: float, dense: Artifact) -> float:
    """Return a size budget in bytes. Up to 1, it is a share of the dense file's size."""
    return budget if budget > 1 else budget * dense.size


@dataclass
class Files:
    """Holds a run's artifacts.

    The `smallest` is the `plain` one's packed twin, if it has one, and `shipped` is either.
    """

    plain: Artifact
    smallest: Artifact
    shipped: Artifact
    load_costs: Figures


def _remove_files(run: RunContext, graphs: Graphs) -> None:
    """Delete the target's files for these graphs from the run's folder, if Paring wrote them."""
    Manifest(run.folder.path).remove([*map(run.target.file_for, graphs), *run.target.other_files])


def write_plain(run: RunContext, graphs: Graphs) -> Artifact:
    """Write the graphs into the run's folder, in place of any files from before."""
    _remove_files(run, graphs)
    if list(graphs) != ["model"]:
        run.folder.manifest().claim(map(run.target.file_for, graphs))
    return run.backend.write(graphs, run.folder.path)


def write_files(run: RunContext, model: nn.Module, dense: Artifact | None, outcomes: BlockOutcomes | None) -> Files:
    """Write the files, and choose the one to ship.

    The packed twin ships where size is the goal, or where it takes little more memory to load. A size budget needs the
    `dense` file, and so does a target that takes weights.
    """
    backend = run.backend
    budget = run.config.quant.size_budget
    graphs = graphs_of(run, model)
    first = next(iter(graphs.values()))
    first.outcomes = outcomes
    plain = write_plain(run, graphs)
    if plain.path.is_file():  # a folder holds its own tokenizer
        run.data.save_beside(run.folder.path)
    most = math.inf if budget is None or dense is None else _budget_bytes(budget, dense)
    is_over = plain.size > most
    packed = None
    if len(graphs) == 1:
        example = run.handler.resized(model, first.example, 2)
        twin = backend.write_packed(plain.path, example, 0 if is_over else LEAST_SAVING)
        if twin is not None:
            packed = backend.open({"model": twin})
    smallest = (packed or plain).size
    if smallest > most and most == budget:  # a budget in bytes is a hard limit, unlike a share
        _remove_files(run, graphs)
        raise WrongFileError(f"the smallest one has {smallest:,} bytes, over quant.size_budget's {most:,.0f}")
    if smallest > most:
        warn(f"the smallest file has {smallest:,} bytes, which is over quant.size_budget's {most:,.0f}")
    costs = backend.load_cost(plain.path) if len(graphs) == 1 else {}
    if packed is None:
        return Files(plain, plain, plain, costs)
    packed_costs = backend.load_cost(packed.path)
    is_light = costs and packed_costs and packed_costs["load_bytes"] <= _MOST_LOAD_RATIO * costs["load_bytes"]
    shipped = packed if is_light or is_over or run.config.export.smallest else plain
    return Files(plain, packed, shipped, costs | {f"packed_{key}": value for key, value in packed_costs.items()})


def bytes_for_weights(
    run: RunContext, dense: PackedModel, trial: nn.Module, layers: Collection[str], budget: float
) -> float:
    """Return what a size budget leaves for the weights of `layers`, which take a byte each in `trial`."""
    with kept_generators():
        original = unpacked(run.build, dense)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the real export gives them
        size = run.backend.write(graphs_of(run, trial, samples=0), Path(folder)).size
        rest = size - sum(make_compressible(trial)[name].raw_weight.numel() for name in layers)
        most = _budget_bytes(budget, dense_artifact(run, original))
    return most - rest - run.backend.packing_overhead(len(layers), min(len(layers), _BUDGET_WIDTHS))


@contextmanager
def exporting(advice: str = "") -> Iterator[None]:
    """Turn a failure of an exporter or a runtime, which each have errors of their own, into a message."""
    try:
        yield
    except HopelessError as error:
        raise HopelessError(f"{error}{advice}") from error
    except Exception as error:
        raise ParingError(f"the export failed: {error}{advice}") from error
