"""Writing a run's files: the plain and the packed one that ship, and the dense one that they are measured against."""

import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingWarning
from paring.export.axes import of_size
from paring.export.onnx_file import export_onnx
from paring.export.packed_file import export_packed
from paring.export.packing import packed_path, packing_overhead
from paring.graph.inputs import Inputs
from paring.layers.adoption import adopt
from paring.layers.checkpoints import PackedModel, load_strictly
from paring.pipeline.assembly import metadata_for, new_model, with_cuts
from paring.pipeline.baseline import cache_key, model_identity
from paring.seeding import kept_generators
from paring.trees import tensors_in

_WIDTHS = 7  # that a size budget chooses among


def _example(model: nn.Module, data: Data) -> Inputs:
    return of_size(model, data.example if data.dynamic_axes else data.typical, 1)


def _options(config: Config, data: Data) -> dict[str, Any]:
    return {
        "metadata": metadata_for(config, data),
        "dynamic_axes": config["export"]["dynamic_axes"] or data.dynamic_axes or None,
    }


def dense_file(config: Config, dense: nn.Module, data: Data) -> Path:
    example, options = _example(dense, data), _options(config, data)
    statistics = [float(buffer.double().sum()) for buffer in dense.buffers()]
    shapes = [list(tensor.shape) for tensor in tensors_in(example).values()]
    path = Path(
        config["cache_dir"], f"dense-{cache_key(model_identity(config, dense), statistics, shapes, options)}.onnx"
    )
    if not path.exists():
        export_onnx(dense, example, path, **options)
    path.touch()
    return path


def _write(config: Config, model: nn.Module, data: Data, path: Path) -> None:
    options = {**_options(config, data), "weight_storage": config["export"]["weight_storage"]}
    export_onnx(model, _example(model, data), path, runtime=config["target"], **options)


def _budget_bytes(budget: float, dense: Path) -> float:
    return budget if budget > 1 else budget * dense.stat().st_size


def write_files(config: Config, model: nn.Module, data: Data, path: Path, dense: Path) -> list[Path]:
    """`path`, and its packed twin if that saves a tenth or is needed to meet a size budget."""
    _write(config, model, data, path)
    data.save_beside(path.parent)
    packed_path(path).unlink(missing_ok=True)
    budget = config["quant"].get("size_budget")
    most = None if budget is None else _budget_bytes(budget, dense)
    over = most is not None and path.stat().st_size > most
    packed = export_packed(path, of_size(model, _example(model, data), 2), least_saving=0 if over else 0.1)
    if most is not None and (size := (packed or path).stat().st_size) > most:
        message = f"the smallest file has {size:,} bytes, which is over quant.size_budget's {most:,.0f}"
        warnings.warn(message, ParingWarning, stacklevel=1)
    return [path] if packed is None else [path, packed]


def bytes_for_weights(
    config: Config, data: Data, dense: PackedModel, trial: nn.Module, layers: Collection[str], budget: float
) -> float:
    """What a size budget leaves for the weights of `layers`, which take a byte each in `trial`."""
    with kept_generators():
        original = with_cuts(new_model(config, len(data.classes), data.shape, example=data.example), dense["channels"])
    load_strictly(original, dense["state"])
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the real export gives them
        _write(config, trial, data, path := Path(folder, "model.onnx"))
        rest = path.stat().st_size - sum(adopt(trial)[name].raw_weight.numel() for name in layers)
        most = _budget_bytes(budget, dense_file(config, original.eval(), data))
    return most - rest - packing_overhead(len(layers), min(len(layers), _WIDTHS))
