"""Exporting a finished model, and measuring the file beside the dense baseline's."""

import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.analysis.accounts import clipped_shares, compressed_share, describe_layers, skipped_layers, zero_share
from paring.analysis.macs import layer_macs
from paring.config.validation import Config
from paring.data.batches import Data
from paring.errors import ParingError, ParingWarning, name_some
from paring.export.onnx_file import export_onnx
from paring.export.runtime import Session, count_layers, latencies_ms, runtime_operators
from paring.export.safetensors_file import export_safetensors
from paring.export.verification import broken_patterns, predictions, stored_sparsity
from paring.graph.calls import call, without_tf32
from paring.graph.layouts import faster_layout
from paring.layers.checkpoints import Checkpoint
from paring.layers.recipe import recipe_of
from paring.pipeline.baseline import cache_key, model_identity
from paring.pipeline.plausibility import AT_CHANCE, skill
from paring.pipeline.stored import compressed_model, stored_model
from paring.pipeline.trainer import device_name, main_device
from paring.runs.folder import RunFolder
from paring.runs.provenance import environment
from paring.runs.records import FORMAT, Record

_MOST_CLIPPED = 0.2


def _share(matches: Tensor) -> float:
    return int(matches.sum()) / len(matches)


def _sizes(path: Path) -> dict[str, int]:
    content = path.read_bytes()
    return {"bytes": len(content), "zipped_bytes": len(zlib.compress(content))}


def _dense_file(config: Config, dense: nn.Module, example: Tensor, metadata: dict[str, Any]) -> Path:
    statistics = [float(buffer.double().sum()) for buffer in dense.buffers()]
    key = cache_key(model_identity(config, dense), statistics, metadata, list(example.shape))
    path = Path(config["cache_dir"], f"dense-{key}.onnx")
    if not path.exists():
        export_onnx(dense, example, path, metadata=metadata)
    path.touch()
    return path


def _torch_predictions(config: Config, model: nn.Module, data: Data) -> tuple[Tensor, Tensor]:
    layout = faster_layout(model.to(main_device(config["trainer"])).eval(), torch.zeros(2, *data.shape))
    with without_tf32():
        result = predictions(lambda x: call(model, x.contiguous(memory_format=layout)), data.evaluation("test"))
    model.cpu()
    return result


def export_and_measure(
    record: Record,
    folder: RunFolder,
    checkpoint: Checkpoint,
    data: Data,
    progress: Callable[[int, int], None],
) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """The run's summary, and its training history."""
    config, settings, path = record.config, record.config["export"], folder.path / "model.onnx"
    model, dense = compressed_model(config, checkpoint).eval(), stored_model(config, checkpoint, "dense")
    example = next(data.evaluation("val"))[0][:1]
    metadata = {"classes": data.classes, "preprocessing": data.preprocessing}
    progress(0, 4)
    export_safetensors(model, folder.path / "model.safetensors")
    try:
        export_onnx(model, example, path, metadata=metadata, weight_storage=settings["weight_storage"])
        dense_path = _dense_file(config, dense, example, metadata)
        progress(1, 4)
        exported, labels = predictions(Session(path), data.evaluation("test"))
        progress(2, 4)
        dense_exported, _ = predictions(Session(dense_path), data.evaluation("test"))
    except Exception as error:  # the exporters and the runtime each have errors of their own
        raise ParingError(f"the export failed: {error}\nThe trained model is safe in {folder.checkpoint}") from error
    compressed, _ = _torch_predictions(config, model, data)
    original, _ = _torch_predictions(config, dense, data)
    progress(3, 4)
    batch = example.expand(settings["latency_batch"], *data.shape)
    times = latencies_ms(
        [dense_path, path], batch, threads=settings["latency_threads"], seconds=settings["latency_seconds"]
    )
    progress(4, 4)

    agreement, broken = _share(exported == compressed), broken_patterns(model, path)
    for name, share in (("model.onnx", agreement), ("the dense export", _share(dense_exported == original))):
        if share < settings["min_agreement"]:
            message = f"THE EXPORT DISAGREES WITH PYTORCH: {name} agrees on only {share:.2%} of the test images"
            warnings.warn(message, ParingWarning, stacklevel=1)
    if broken:
        warnings.warn(
            f"THE PRUNING PATTERN WAS NOT FOUND in model.onnx for {name_some(broken)}",
            ParingWarning,
            stacklevel=1,
        )

    if skill(exported, labels) < AT_CHANCE < 2 * AT_CHANCE < skill(dense_exported, labels):
        message = "the compressed model scores no better than chance: lower optim.lr, or compress less"
        warnings.warn(message, ParingWarning, stacklevel=1)
    clipped = clipped_shares(model, next(data.evaluation("val"))[0])
    if swamped := [name.partition(".activations")[0] for name, share in clipped.items() if share > _MOST_CLIPPED]:
        message = (
            f"up to {max(clipped.values()):.0%} of the activations at {name_some(dict.fromkeys(swamped), 3)} lie far "
            "beyond their range, as when training has diverged: lower optim.lr, or set trainer.gradient_clip_val"
        )
        warnings.warn(message, ParingWarning, stacklevel=1)

    layers, macs = describe_layers(model), layer_macs(model, example)[1]
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    summary = {
        "format": FORMAT,
        "seed": config["seed"],
        "steps": checkpoint["global_step"],
        "train_seconds": monitor["seconds"],
        "test_images": len(labels),
        "classes": data.classes,
        "class_counts": data.class_counts,
        "preprocessing": data.preprocessing,
        "dense": {
            "accuracy": _share(dense_exported == labels),
            "macs": layer_macs(dense, example)[1],
            **_sizes(dense_path),
            "latency_ms": times[0],
        },
        "compressed": {
            "accuracy": _share(compressed == labels),
            "macs": macs,
            "sparsity": zero_share(layers),
        },
        "exported": {
            "accuracy": _share(exported == labels),
            "agreement": agreement,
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
