"""Writing a run's files: the plain export, its smaller packed copy, and the dense export to compare them with.

The packed copy computes the same as the plain file, but stores its weights in fewer bytes and expands them while it
loads. An `Artifact` is an exported model that can be run, and to ship a file is to name it as the run's result.
The dense model is the uncompressed one. The target is the runtime that the files are for, and its backend writes them.
"""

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
from paring.run.stored import stored_dense_model
from paring.system.manifest import Manifest
from paring.system.seeding import kept_generators
from paring.targets.artifact import Artifact
from paring.targets.graphs import ExportOptions, Graphs, list_graphs_in_metadata

_BUDGET_WIDTHS = 7  # the number of bit widths that a size budget chooses among
_CHECKED_SAMPLES = 128  # a file must agree with its model on so many validation samples
_MOST_LOAD_RATIO = 1.5  # the packed file ships if it loads in at most so many times the plain file's memory
LEAST_SAVING = 0.1  # a packed file is worth writing if it saves at least this share of the plain file's bytes


def _export_options(run: RunContext, samples: int) -> ExportOptions:
    """Return the options that the config and the data give, for a file that is checked on so many samples."""
    data = run.data
    settings = run.config.export
    metadata = run.metadata()
    # `defined_by` only names the user's code that prepares the inputs, which means nothing to the file's reader.
    if "defined_by" in data.preprocessing:
        metadata["preprocessing"] = {}
    options = ExportOptions(
        metadata={**metadata, "target": run.target.name},
        dynamic_axes=settings.dynamic_axes,
        largest=settings.largest or {},  # the largest size that the file must take along each dynamic axis
        input_names=data.input_names,
        suppression=data.task.get("suppression"),  # the settings of a detector's non-maximum suppression
        samples=Spool(inputs for inputs, _ in data.validation_sample(samples)) if samples else (),
        weight_storage=settings.weight_storage,
        batch_size=settings.latency_batch,
        progress=run.bars,
    )
    if options.dynamic_axes is not None or not any(data.dynamic_axes):
        return options
    # The user has named no dynamic axes, so those of the data are taken.
    by_position = {str(index): axes for index, axes in enumerate(data.dynamic_axes)}
    largest_sizes = {**data.largest, **options.largest}  # a size that the user has set replaces the data's
    # `usual` is a typical size of each dynamic axis, such as a text's length, at which a target may time its kernels.
    return replace(options, dynamic_axes=by_position, largest=largest_sizes, usual=data.usual_sizes())


def graphs_of(run: RunContext, model: nn.Module, samples: int = _CHECKED_SAMPLES) -> Graphs:
    """Return the model's graphs. A graph is one function of the model, which is exported as a file of its own.

    The run's task decides which graphs there are. Usually there is one, called "model". Otherwise, the metadata of each
    file lists the names of all. Each file will be checked on so many validation `samples`.
    """
    return list_graphs_in_metadata(run.handler.graphs(run.config, run.data, model, _export_options(run, samples)))


def dense_artifact(run: RunContext, dense: nn.Module) -> Artifact:
    """Export the dense model into the cache, unless it is there."""
    graphs = graphs_of(run, dense)

    def cache_identity() -> list[object]:
        """Return all that affects the file, for its name in the cache."""
        graph = next(iter(graphs.values()))
        checksums = [float(buffer.double().sum()) for buffer in dense.buffers()]
        # A model that is given as an object may be of a class in a notebook, which has no source file to take a digest
        # of. An edit to that class shows only in the model's outputs, so the first 1000 of their values are added.
        if run.config.model.kind == "given":
            checksums += probe(graph.model, graph.example).flatten()[:1000].tolist()
        shapes = [list(tensor.shape) for tensor in tensor_list(graph.example)]
        interface = [run.metadata(), graph.options.dynamic_axes, graph.options.largest, graph.options.input_names]
        code = code_of({"plugins": run.config.plugins})  # digests of the plug-ins' source files
        return [model_identity(run.config, dense), checksums, shapes, interface, run.data.fingerprint, code]

    return run.backend.write_dense(graphs, run.scratch, cache_identity)


def _is_in_bytes(budget: float | None) -> bool:
    """Return whether a size budget is given as a number of bytes. One of at most 1 is a share of the dense file."""
    return budget is not None and budget > 1


def _budget_bytes(budget: float, dense: Artifact) -> float:
    """Return a size budget in bytes, whether it is given so or as a share of the `dense` file's size."""
    return budget if _is_in_bytes(budget) else budget * dense.size


@dataclass
class Files:
    """Holds a run's exported files, and the `load_costs` that the backend has measured for them.

    `smallest` is the packed copy of `plain` if there is one, and otherwise `plain` itself. `shipped` is one of the two.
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
    if list(graphs) != ["model"]:  # the usual file's name has been reserved since the run began
        # This reserves the files' names, and refuses if a file of the user's has one of them.
        run.folder.manifest().claim(map(run.target.file_for, graphs))
    return run.backend.write(graphs, run.folder.path)


def write_files(run: RunContext, model: nn.Module, dense: Artifact | None, outcomes: BlockOutcomes | None) -> Files:
    """Write the model's plain file and, where it pays, a packed copy. Then choose which of them to ship.

    The packed one ships if `export.smallest` is set, if the plain one is over the size budget, or if it takes little
    more memory to load. The `dense` file must be given if there is a size budget, or if the target's file holds only
    weights. `outcomes` are the results for each block, if the model was compressed block by block.
    """
    backend = run.backend
    budget = run.config.quant.size_budget
    graphs = graphs_of(run, model)
    first_graph = next(iter(graphs.values()))
    first_graph.outcomes = outcomes
    plain = write_plain(run, graphs)
    if plain.path.is_file():  # an export that is a folder has any tokenizer inside it already
        run.data.save_beside(run.folder.path)  # saves what is needed to prepare an input, such as a tokenizer
    most_bytes = math.inf if budget is None or dense is None else _budget_bytes(budget, dense)
    is_over_budget = plain.size > most_bytes
    smallest = plain
    if len(graphs) == 1:
        example = run.handler.resized(model, first_graph.example, 2)  # a batch of two samples
        # If the plain file is over the budget, any saving is worth a packed copy.
        if packed_path := backend.write_packed(plain.path, example, 0 if is_over_budget else LEAST_SAVING):
            smallest = backend.open({"model": packed_path})
    if smallest.size > most_bytes:
        excess = f"{smallest.size:,} bytes, over quant.size_budget's {most_bytes:,.0f}"
        if _is_in_bytes(budget):  # such a budget is a hard limit, unlike a share
            _remove_files(run, graphs)
            raise WrongFileError(f"the smallest one has {excess}")
        warn(f"the smallest file has {excess}")
    # These figures, such as the memory that loading takes, are empty where they are not measured.
    costs = backend.load_cost(plain.path) if len(graphs) == 1 else {}
    if smallest is plain:
        return Files(plain, plain, plain, costs)
    packed_costs = backend.load_cost(smallest.path)
    loads_lightly = costs and packed_costs and packed_costs["load_bytes"] <= _MOST_LOAD_RATIO * costs["load_bytes"]
    shipped = smallest if loads_lightly or is_over_budget or run.config.export.smallest else plain
    return Files(plain, smallest, shipped, costs | {f"packed_{key}": value for key, value in packed_costs.items()})


def bytes_for_weights(
    run: RunContext, saved_dense: PackedModel, one_byte_model: nn.Module, layers: Collection[str], budget: float
) -> float:
    """Return how many bytes a size `budget` leaves for the weights of `layers`, after all else in the file.

    `one_byte_model` is a version of the model in which each of those weights takes one byte. It is exported to find the
    size of the rest. `saved_dense` is the dense model as a checkpoint stores it. Despite its name, a `PackedModel` has
    nothing to do with a packed file.
    """
    with kept_generators():  # building the dense model must not change the random numbers that are drawn next
        dense_model = stored_dense_model(run.build, saved_dense)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the final export will give the same warnings
        size = run.backend.write(graphs_of(run, one_byte_model, samples=0), Path(folder)).size
        other_bytes = size - sum(make_compressible(one_byte_model)[name].raw_weight.numel() for name in layers)
        most_bytes = _budget_bytes(budget, dense_artifact(run, dense_model))
    # To expand its weights, a packed file needs further bytes for each layer and for each bit width in use.
    most_widths = min(len(layers), _BUDGET_WIDTHS)
    return most_bytes - other_bytes - run.backend.packing_overhead(len(layers), most_widths)


@contextmanager
def exporting(advice: str = "") -> Iterator[None]:
    """Turn any failure within into a `ParingError` whose message ends in `advice`.

    Exporters and runtimes each raise errors of their own classes. A `HopelessError`, which says that resuming the run
    would fail again, keeps its class.
    """
    try:
        yield
    except HopelessError as error:
        raise HopelessError(f"{error}{advice}") from error
    except Exception as error:
        raise ParingError(f"the export failed: {error}{advice}") from error
