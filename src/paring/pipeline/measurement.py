"""Exporting a finished model, and measuring the file beside the dense baseline's."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.analysis.accounts import clipped_shares, compressed_share, describe_layers, skipped_layers, zero_share
from paring.analysis.macs import layer_macs
from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError, ParingWarning, name_some
from paring.export.axes import BATCH, batch_axes
from paring.export.onnx_file import export_onnx
from paring.export.runtime import Session, count_layers, latencies_ms, runtime_operators
from paring.export.safetensors_file import export_safetensors
from paring.export.verification import broken_patterns, stored_sparsity
from paring.graph.calls import call, placed, without_tf32
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.spool import Spool
from paring.layers.checkpoints import Checkpoint
from paring.layers.recipe import recipe_of
from paring.pipeline.assembly import task_for
from paring.pipeline.baseline import cache_key, model_identity
from paring.pipeline.plausibility import AT_CHANCE
from paring.pipeline.stored import compressed_model, stored_model
from paring.pipeline.trainer import device_name, main_device
from paring.runs.folder import RunFolder
from paring.runs.provenance import environment
from paring.runs.records import FORMAT, Record
from paring.summaries import History, MetricName, Summary
from paring.tasks.task import evaluate
from paring.trees import map_tensors, tensors_in

_MOST_CLIPPED = 0.2


def _sizes(path: Path) -> dict[str, int]:
    content = path.read_bytes()
    return {"bytes": len(content), "zipped_bytes": len(zlib.compress(content))}


def _dense_file(config: Config, dense: nn.Module, example: Inputs, metadata: dict[str, Any]) -> Path:
    statistics = [float(buffer.double().sum()) for buffer in dense.buffers()]
    shapes, axes = [list(tensor.shape) for tensor in tensors_in(example).values()], config["export"]["dynamic_axes"]
    path = Path(
        config["cache_dir"],
        f"dense-{cache_key(model_identity(config, dense), statistics, metadata, shapes, axes)}.onnx",
    )
    if not path.exists():
        export_onnx(dense, example, path, metadata=metadata, dynamic_axes=axes)
    path.touch()
    return path


def _test_outputs(predict: Callable[[Any], Any], config: Config, data: Data) -> Spool[Any]:
    outputs = (predict(inputs) for inputs, _ in data.evaluation("test"))
    return Spool((map_tensors(lambda _, y: y.cpu(), output) for output in outputs), Path(config["cache_dir"]))


def _torch_outputs(model: nn.Module, config: Config, data: Data) -> Spool[Any]:
    faster_layout(model.to(main_device(config["trainer"])).eval(), data.example)
    with torch.no_grad(), without_tf32():
        outputs = _test_outputs(partial(call, model), config, data)
    model.cpu()
    return outputs


def _of_size(model: nn.Module, inputs: Inputs, size: int) -> Inputs:
    if isinstance(inputs, Tensor):
        return inputs[:1].expand(size, *inputs.shape[1:])
    return batch_axes(model, placed(model, inputs)).resized({BATCH: size})


def _warn(message: str) -> None:
    warnings.warn(message, ParingWarning, stacklevel=2)


def _warn_if_swamped(model: nn.Module, inputs: Inputs) -> None:
    clipped = clipped_shares(model, inputs)
    if swamped := [name.partition(".activations")[0] for name, share in clipped.items() if share > _MOST_CLIPPED]:
        _warn(
            f"up to {max(clipped.values()):.0%} of the activations at {name_some(dict.fromkeys(swamped), 3)} lie far "
            "beyond their range, as when training has diverged: lower optim.lr, or set trainer.gradient_clip_val"
        )


def export_and_measure(
    record: Record,
    folder: RunFolder,
    checkpoint: Checkpoint,
    data: Data,
    progress: Callable[[int, int], None],
) -> tuple[Summary, History]:
    """The run's summary, and its training history."""
    config, settings, path = record.config, record.config["export"], folder.path / "model.onnx"
    model, dense = compressed_model(config, checkpoint).eval(), stored_model(config, checkpoint, "dense")
    task, sample = task_for(config, data.classes), next(data.evaluation("val"))[0]
    example, metadata = _of_size(model, sample, 1), {"classes": data.classes, "preprocessing": data.preprocessing}
    progress(0, 4)
    export_safetensors(model, folder.path / "model.safetensors")
    try:
        storage, axes = settings["weight_storage"], settings["dynamic_axes"]
        export_onnx(model, example, path, metadata=metadata, weight_storage=storage, dynamic_axes=axes)
        dense_path = _dense_file(config, dense, example, metadata)
        progress(1, 4)
        shipped = _test_outputs(Session(path).predict, config, data)
        progress(2, 4)
        dense_shipped = _test_outputs(Session(dense_path).predict, config, data)
    except Exception as error:  # the exporters and the runtime each have errors of their own
        raise ParingError(f"the export failed: {error}\nThe trained model is safe in {folder.checkpoint}") from error
    targets = Spool(target for _, target in data.evaluation("test"))
    compressed = evaluate(task, _torch_outputs(model, config, data), targets, shipped)
    original = evaluate(task, _torch_outputs(dense, config, data), targets, dense_shipped)
    exported, baseline = evaluate(task, shipped, targets, dense_shipped), evaluate(task, dense_shipped, targets)
    progress(3, 4)
    batch = _of_size(model, sample, settings["latency_batch"])
    times = latencies_ms(
        [dense_path, path], batch, threads=settings["latency_threads"], seconds=settings["latency_seconds"]
    )
    progress(4, 4)

    for name, share in (("model.onnx", compressed["agreement"]), ("the dense export", original["agreement"])):
        if share < settings["min_agreement"]:
            _warn(f"THE EXPORT DISAGREES WITH PYTORCH: {name} agrees on only {share:.2%} of the test images")
    if broken := broken_patterns(model, path):
        _warn(f"THE PRUNING PATTERN WAS NOT FOUND in model.onnx for {name_some(broken)}")
    if task.skill(shipped, targets) < AT_CHANCE < 2 * AT_CHANCE < task.skill(dense_shipped, targets):
        _warn("the compressed model scores no better than chance: lower optim.lr, or compress less")
    _warn_if_swamped(model, sample)

    def scored(scores: Mapping[str, float]) -> dict[str, float]:
        return dict.fromkeys((task.metric.name, "score"), scores[task.metric.name])

    layers, macs = describe_layers(model), layer_macs(model, example)[1]
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    summary: Summary = {
        "format": FORMAT,
        "seed": config["seed"],
        "steps": checkpoint["global_step"],
        "train_seconds": monitor["seconds"],
        "test_images": int(exported["count"]),
        "metric": MetricName(name=task.metric.name, higher_is_better=task.metric.higher_is_better),
        "classes": data.classes,
        "class_counts": data.class_counts,
        "preprocessing": data.preprocessing,
        "dense": {
            **scored(baseline),
            "macs": layer_macs(dense, example)[1],
            **_sizes(dense_path),
            "latency_ms": times[0],
        },
        "compressed": {
            **scored(compressed),
            "macs": macs,
            "sparsity": zero_share(layers),
        },
        "exported": {
            **scored(exported),
            "agreement": compressed["agreement"],
            "dense_agreement": exported["agreement"],
            "divergence": exported["divergence"],
            "sparsity": stored_sparsity(model, path),
            **_sizes(path),
            "latency_ms": times[1],
            "pattern_holds": not broken,
            **count_layers(runtime_operators(path)),
        },
        "coverage": compressed_share(model),
        "layers": layers,
        "skipped": skipped_layers(model),
        "remarks": recipe_of(model).get("remarks", []),
        "identity": {
            "data": data.fingerprint,
            "code": cache_key(record.code),
            "hidden": cache_key([entry for entry in record.hidden if not entry[0].startswith("data.")]),
            "files": cache_key(record.files),
        },
        "command": record.shell_command(),
        "overrides": record.stored()["overrides"],
        "config": record.stored()["config"],
        "environment": environment(record.threads, device_name(main_device(config["trainer"]))),
    }
    return summary, monitor["history"]
