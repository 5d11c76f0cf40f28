"""Writing a run's files: the one that ships, its packed twin, and the dense one that they are measured against."""

import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from paring.data.batches import Data
from paring.errors import HopelessError, ParingError, ParingWarning, WrongFileError
from paring.graph.axes import of_size
from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.graph.spool import Spool
from paring.graph.trees import tensors_in
from paring.layers.adoption import adopt
from paring.layers.checkpoints import PackedModel
from paring.records.summaries import Figures
from paring.run.baseline import model_identity
from paring.run.job import Job
from paring.run.storage.cache import cache_key
from paring.run.stored import unpacked
from paring.system.manifest import Manifest
from paring.system.seeding import kept_generators
from paring.targets.choice import target_named
from paring.targets.onnx.packing import packed_path, packing_overhead
from paring.targets.target import ExportOptions, Written

_WIDTHS = 7  # that a size budget chooses among
_CHECKED = 128  # validation samples
_MOST_LOAD = 1.5  # times the plain file's memory, for the packed one to ship in its place


def _example(model: nn.Module, data: Data) -> Inputs:
    return of_size(model, data.traced, 1)


def export_options(job: Job, samples: int = _CHECKED) -> ExportOptions:
    data, settings, metadata = job.data, job.config["export"], job.metadata()
    if "defined_by" in data.preprocessing:  # the name of the user's class means nothing to the file's reader
        metadata["preprocessing"] = {}
    options = ExportOptions(
        metadata=metadata,
        dynamic_axes=settings["dynamic_axes"],
        input_names=data.input_names,
        suppression=data.task.get("suppression"),
        samples=Spool(inputs for inputs, _ in data.validation_sample(samples)),
        weight_storage=settings["weight_storage"],
        batch_size=settings["latency_batch"],
        progress=job.bars,
    )
    if options.dynamic_axes is not None or not any(data.dynamic_axes):
        return options
    by_position = {str(index): axes for index, axes in enumerate(data.dynamic_axes)}
    return replace(options, dynamic_axes=by_position, largest=data.largest, usual=data.usual_sizes())


def dense_file(job: Job, dense: nn.Module) -> Path:
    """Export the dense model into the cache, unless it is there. Every target that takes ONNX shares one file."""
    target, plain = job.target, target_named("cpu")
    target = plain if target.supports.file_name == plain.supports.file_name else target
    example, options = _example(dense, job.data), export_options(job)
    statistics = [float(buffer.double().sum()) for buffer in dense.buffers()]
    if job.config["model"]["kind"] == "given":  # a class in a notebook has no file whose edits would show
        statistics += probe(dense, example).flatten()[:1000].tolist()
    shapes = [list(tensor.shape) for tensor in tensors_in(example).values()]
    form = [options.metadata, options.dynamic_axes, options.largest, options.input_names, target.machine()]
    key = cache_key(model_identity(job.config, dense), statistics, shapes, form, job.data.fingerprint)
    path = job.scratch / f"dense-{key}{Path(target.supports.file_name).suffix}"
    if not path.exists():
        target.write(dense, example, path, options)
    path.touch()
    return path


def _budget_bytes(budget: float, dense: Path) -> float:
    return budget if budget > 1 else budget * dense.stat().st_size


@dataclass
class Files:
    plain: Path
    packed: Path | None
    shipped: Path
    written: Written
    load_costs: dict[Path, Figures]


def write_plain(job: Job, model: nn.Module) -> tuple[Path, Written]:
    path = job.folder.path / job.target.supports.file_name
    Manifest(path.parent).remove([path.name, packed_path(path).name])
    return path, job.target.write(model, _example(model, job.data), path, export_options(job))


def write_files(job: Job, model: nn.Module, dense: Path | None) -> Files:
    """The packed twin ships where size is the goal, or where it takes little more memory to load.

    `dense` is needed for a size budget.
    """
    config, data, folder = job.config, job.data, job.folder.path
    target, budget = job.target, config["quant"].get("size_budget")
    path, written = write_plain(job, model)
    data.save_beside(folder)
    most = None if budget is None or dense is None else _budget_bytes(budget, dense)
    over = most is not None and path.stat().st_size > most
    packed = target.write_packed(path, of_size(model, _example(model, data), 2), 0 if over else 0.1)
    if most is not None and (size := (packed or path).stat().st_size) > most:
        if most == budget:
            Manifest(folder).remove([path.name, packed_path(path).name])
            raise WrongFileError(f"the smallest one has {size:,} bytes, over quant.size_budget's {most:,.0f}")
        message = f"the smallest file has {size:,} bytes, which is over quant.size_budget's {most:,.0f}"
        warnings.warn(message, ParingWarning, stacklevel=1)
    costs = {file: target.load_cost(file) for file in (path, packed) if file is not None}
    if packed is None:
        return Files(path, None, path, written, costs)
    light = all(costs.values()) and costs[packed]["load_bytes"] <= _MOST_LOAD * costs[path]["load_bytes"]
    return Files(path, packed, packed if light or over or config["export"]["smallest"] else path, written, costs)


def bytes_for_weights(job: Job, dense: PackedModel, trial: nn.Module, layers: Collection[str], budget: float) -> float:
    """What a size budget leaves for the weights of `layers`, which take a byte each in `trial`."""
    with kept_generators():
        original = unpacked(job.build, dense)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the real export gives them
        path = Path(folder, job.target.supports.file_name)
        job.target.write(trial, _example(trial, job.data), path, replace(export_options(job), samples=()))
        rest = path.stat().st_size - sum(adopt(trial)[name].raw_weight.numel() for name in layers)
        most = _budget_bytes(budget, dense_file(job, original))
    return most - rest - packing_overhead(len(layers), min(len(layers), _WIDTHS))


@contextmanager
def exporting(advice: str = "") -> Iterator[None]:
    """Turn a failure of an exporter or a runtime, which each have errors of their own, into a message."""
    try:
        yield
    except WrongFileError as error:
        raise HopelessError(f"{error}{advice}") from error
    except Exception as error:
        raise ParingError(f"the export failed: {error}{advice}") from error
