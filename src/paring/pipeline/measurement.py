"""Exporting a finished model, and measuring the file beside the dense baseline's."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from paring.analysis.accounts import clipped_shares, compressed_share, describe_layers, skipped_layers, zero_share
from paring.analysis.macs import layer_macs
from paring.config.schema import Config
from paring.data.batches import Data, first_samples
from paring.errors import ParingError, ParingWarning, name_some
from paring.export.axes import of_size
from paring.export.runtime import Runner, Session, latencies_ms
from paring.export.safetensors_file import export_safetensors
from paring.export.targets import TARGETS
from paring.export.verification import broken_patterns, export_error, stored_sparsity
from paring.graph.calls import call, without_tf32
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.spool import Spool
from paring.layers.checkpoints import Checkpoint
from paring.layers.recipe import recipe_of
from paring.pipeline.assembly import task_for
from paring.pipeline.baseline import cache_key
from paring.pipeline.plausibility import AT_CHANCE
from paring.pipeline.previews import write_masks
from paring.pipeline.shipping import dense_file, write_files
from paring.pipeline.stored import compressed_model, stored_model
from paring.pipeline.trainer import device_name, main_device
from paring.runs.folder import RunFolder
from paring.runs.provenance import environment
from paring.runs.records import FORMAT, Record
from paring.summaries import MASKS, ClassRow, Figures, History, MetricName, Summary
from paring.tasks.class_scores import logits_of
from paring.tasks.pairs import class_scores, paired_drop, points_lost
from paring.tasks.task import evaluate
from paring.trees import map_tensors, tensors_in

_MOST_CLIPPED = 0.2
_JUDGED = 128  # samples


def _sizes(path: Path) -> dict[str, int]:
    content = path.read_bytes()
    return {"bytes": len(content), "zipped_bytes": len(zlib.compress(content))}


def _outputs(predict: Callable[[Any], Any], config: Config, data: Data, split: str = "test") -> Spool[Any]:
    outputs = (predict(inputs) for inputs, _ in data.evaluation(split))
    return Spool((map_tensors(lambda _, y: y.cpu(), output) for output in outputs), Path(config["cache_dir"]))


def _targets(data: Data, split: str) -> Spool[Any]:
    """Without labels, any class will do: only the comparisons are reported."""
    return Spool(target * 0 if split in data.unlabelled else target for _, target in data.evaluation(split))


def _torch_outputs(model: nn.Module, config: Config, data: Data) -> Spool[Any]:
    faster_layout(model.to(main_device(config["trainer"])).eval(), data.example)
    with torch.no_grad(), without_tf32():
        outputs = _outputs(partial(call, model), config, data)
    model.cpu()
    return outputs


def _warn(message: str) -> None:
    warnings.warn(message, ParingWarning, stacklevel=2)


def _warn_if_swamped(model: nn.Module, inputs: Inputs) -> None:
    clipped = clipped_shares(model, inputs)
    if swamped := [name.partition(".activations")[0] for name, share in clipped.items() if share > _MOST_CLIPPED]:
        _warn(
            f"up to {max(clipped.values()):.0%} of the activations at {name_some(dict.fromkeys(swamped), 3)} lie far "
            "beyond their range, as when training has diverged: lower optim.lr, or set trainer.gradient_clip_val"
        )


def _judged(name: str, model: nn.Module, file: Runner, data: Data) -> Figures:
    error, explained = export_error(model, file, (x for x, _ in first_samples(data.evaluation("test"), _JUDGED)))
    if error > explained:
        _warn(f"THE EXPORT DISAGREES WITH PYTORCH: {name} is {error:.2%} off, where rounding explains {explained:.2%}")
    return {"error": error, "explained_error": explained}


def run_fields(record: Record, data: Data) -> Summary:
    """The part of a summary that says what was run."""
    config = record.config
    return {
        "format": FORMAT,
        "seed": config["seed"],
        "test_images": data.size("test"),
        "preprocessing": data.preprocessing,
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
    task, sample = task_for(config, data), data.typical
    example, target = of_size(model, sample, 1), TARGETS[config["target"]]
    progress(0, 4)
    export_safetensors(model, folder.path / "model.safetensors")
    try:
        dense_path = dense_file(config, dense, data)
        paths = write_files(config, model, data, path, dense_path)
        progress(1, 4)
        file, dense_export = target.open(path), target.open(dense_path)
        shipped, dense_shipped = (_outputs(session.predict, config, data) for session in (file, dense_export))
    except Exception as error:  # the exporters and the runtime each have errors of their own
        raise ParingError(f"the export failed: {error}\nThe trained model is safe in {folder.checkpoint}") from error
    progress(2, 4)
    validation = {
        stage: evaluate(task, (session.predict(x) for x, _ in data.evaluation("val")), _targets(data, "val"))[
            task.metric.name
        ]
        for stage, session in (("dense", dense_export), ("exported", file))
        if "val" not in data.unlabelled
    }
    errors, targets = _judged("model.onnx", model, file, data), _targets(data, "test")
    _judged("the dense export", dense, dense_export, data)
    compressed = evaluate(task, _torch_outputs(model, config, data), targets, shipped)
    original = evaluate(task, _torch_outputs(dense, config, data), targets, dense_shipped)
    exported, baseline = evaluate(task, shipped, targets, dense_shipped), evaluate(task, dense_shipped, targets)
    progress(3, 4)
    timing: dict[str, Any] = {"threads": settings["latency_threads"], "seconds": settings["latency_seconds"]}
    batch = of_size(model, sample, settings["latency_batch"])
    timed = target.open if target.is_run else Session
    times = latencies_ms([dense_path, *paths], batch, open_file=timed, **timing)
    progress(4, 4)

    for name, share in (("model.onnx", compressed["agreement"]), ("the dense export", original["agreement"])):
        if share < (settings["min_agreement"] or 0):
            _warn(f"{name} agrees with PyTorch on only {share:.2%} of the test samples, below export.min_agreement")
    if broken := broken_patterns(model, path):
        _warn(f"THE PRUNING PATTERN WAS NOT FOUND in model.onnx for {name_some(broken)}")
    labelled = "test" not in data.unlabelled
    if labelled and task.skill(shipped, targets) < AT_CHANCE < 2 * AT_CHANCE < task.skill(dense_shipped, targets):
        _warn("the compressed model scores no better than chance: lower optim.lr, or compress less")
    _warn_if_swamped(model, sample)

    def scored(scores: Mapping[str, float]) -> dict[str, float]:
        found = {name: scores[name] for name in ("accuracy", task.metric.name) if name in scores}
        return {**found, "score": scores[task.metric.name]} if labelled else {}

    if data.task["kind"] == "segmentation" and isinstance(images := next(data.evaluation("test"))[0], torch.Tensor):
        masks = [logits_of(outputs[0]).argmax(1) for outputs in (dense_shipped, shipped)]
        write_masks(folder.path / MASKS, images, [targets[0], *masks])

    by_class = [class_scores(task, outputs, targets) if labelled else {} for outputs in (dense_shipped, shipped)]
    layers, macs = describe_layers(model), layer_macs(model, example)[1]
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    summary: Summary = {
        **run_fields(record, data),
        "steps": checkpoint["global_step"],
        "train_seconds": monitor["seconds"],
        "metric": cast(MetricName, task.metric.stored()),
        "classes": data.classes,
        "class_counts": data.class_counts,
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
            **(paired_drop(task, shipped, dense_shipped, list(targets)) if labelled else {}),
            "agreement": compressed["agreement"],
            "dense_agreement": exported["agreement"],
            "divergence": exported["divergence"],
            "sparsity": stored_sparsity(model, path),
            **_sizes(path),
            "packed_bytes": paths[-1].stat().st_size,
            "latency_ms": times[1],
            "packed_latency_ms": times[-1],
            **errors,
            "pattern_holds": not broken,
            **timed(path).count_layers(),
        },
        "validation": validation,
        "by_class": [
            ClassRow(
                name=data.classes[label],
                samples=data.class_counts["test"][label],
                dense=score,
                exported=by_class[1][label],
                drop=points_lost(task, score, by_class[1][label]),
            )
            for label, score in by_class[0].items()
            if label < len(data.classes)
        ],
        "file": {
            "name": paths[-1].name,
            "target": config["target"],
            "measured_in": target.runs_in,
            "inputs": {name: list(x.shape) for name, x in zip(file.names, tensors_in(example).values(), strict=False)},
        },
        "coverage": compressed_share(model),
        "layers": layers,
        "skipped": skipped_layers(model),
        "remarks": recipe_of(model).get("remarks", []),
    }
    if not data.has_classes:
        del summary["classes"], summary["class_counts"]
    return summary, monitor["history"]
