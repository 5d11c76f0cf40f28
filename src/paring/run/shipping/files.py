"""Writing a run's files: the one that ships, its packed twin, and the dense one that they are measured against."""

import tempfile
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data, first_samples
from paring.errors import ParingWarning, WrongFileError
from paring.graph.axes import of_size
from paring.graph.inputs import Inputs
from paring.graph.spool import Spool
from paring.layers.adoption import adopt
from paring.layers.checkpoints import PackedModel, load_strictly
from paring.manifest import Manifest
from paring.records.summaries import Figures
from paring.run.assembly import metadata_for, new_model, with_cuts
from paring.run.baseline import cache_key, model_identity
from paring.seeding import kept_generators
from paring.targets.choice import TARGETS
from paring.targets.onnx.packing import packed_path, packing_overhead
from paring.targets.target import ExportOptions, Target, Written
from paring.trees import tensors_in

_WIDTHS = 7  # that a size budget chooses among
_CHECKED = 128  # validation samples
_MOST_LOAD = 1.5  # times the plain file's memory, for the packed one to ship in its place


def target_of(config: Config) -> Target:
    return TARGETS[config["target"]].for_format(config["quant"].get("format", "int"))


def _example(model: nn.Module, data: Data) -> Inputs:
    return of_size(model, data.example if data.dynamic_axes else data.typical, 1)


def _options(config: Config, data: Data) -> ExportOptions:
    own = config["export"]["dynamic_axes"] is None
    return ExportOptions(
        metadata=metadata_for(config, data),
        dynamic_axes=config["export"]["dynamic_axes"] or data.dynamic_axes or None,
        largest=data.largest if own else {},
        usual=data.usual_sizes() if own else {},
        samples=Spool(inputs for inputs, _ in first_samples(data.evaluation("val"), _CHECKED)),
        weight_storage=config["export"]["weight_storage"],
        batch_size=config["export"]["latency_batch"],
    )


def dense_file(config: Config, dense: nn.Module, data: Data) -> Path:
    """It is ONNX Runtime's own for every target that takes ONNX."""
    target = target_of(config)
    target = TARGETS["cpu"] if target.supports.file_name == TARGETS["cpu"].supports.file_name else target
    example, options = _example(dense, data), _options(config, data)
    statistics = [float(buffer.double().sum()) for buffer in dense.buffers()]
    shapes = [list(tensor.shape) for tensor in tensors_in(example).values()]
    form = [options.metadata, options.dynamic_axes, options.largest, target.machine(), data.fingerprint]
    key = cache_key(model_identity(config, dense), statistics, shapes, form)
    path = Path(config["cache_dir"], f"dense-{key}{Path(target.supports.file_name).suffix}")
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


def write_files(config: Config, model: nn.Module, data: Data, folder: Path, dense: Path | None) -> Files:
    """The packed twin ships where size is the goal, or where it takes little more memory to load.

    `dense` is needed for a size budget.
    """
    target, budget = target_of(config), config["quant"].get("size_budget")
    path = folder / target.supports.file_name
    Manifest(folder).remove([path.name, packed_path(path).name])
    written = target.write(model, _example(model, data), path, _options(config, data))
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


def bytes_for_weights(
    config: Config, data: Data, dense: PackedModel, trial: nn.Module, layers: Collection[str], budget: float
) -> float:
    """What a size budget leaves for the weights of `layers`, which take a byte each in `trial`."""
    with kept_generators():
        original = with_cuts(new_model(config, len(data.classes), data.shape, example=data.example), dense["channels"])
    load_strictly(original, dense["state"])
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the real export gives them
        path = Path(folder, target_of(config).supports.file_name)
        target_of(config).write(trial, _example(trial, data), path, replace(_options(config, data), samples=()))
        rest = path.stat().st_size - sum(adopt(trial)[name].raw_weight.numel() for name in layers)
        most = _budget_bytes(budget, dense_file(config, original.eval(), data))
    return most - rest - packing_overhead(len(layers), min(len(layers), _WIDTHS))
