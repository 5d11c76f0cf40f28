"""Exporting a finished model, and measuring the file beside the dense baseline's."""

import io
import json
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import NoPlainWeightsError, ParingWarning, name_some
from paring.graph.axes import of_size
from paring.graph.calls import call, without_tf32
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.spool import Spool
from paring.graph.trees import map_tensors, tensors_in
from paring.layers.accounts import clipped_shares, compressed_share, describe_layers, skipped_layers, zero_share
from paring.layers.checkpoints import Checkpoint
from paring.layers.macs import layer_macs
from paring.layers.plain import plain_state
from paring.layers.recipe import recipe_of
from paring.layers.safetensors_file import export_safetensors
from paring.records.summaries import BLOCKS, PICTURES, ClassRow, Figures, History, MetricName, Summary
from paring.run.job import Job
from paring.run.shipping.files import Files, dense_file, exporting, write_files
from paring.run.shipping.objections import objections_to
from paring.run.storage.cache import cache_key
from paring.run.storage.provenance import environment
from paring.run.storage.records import FORMAT
from paring.run.stored import compressed_model, unpacked
from paring.run.training.trainer import device_name, world_size
from paring.scoring.pairs import as_reported, class_scores, paired_drop, points_lost, scores_by_block
from paring.scoring.scorer import evaluate
from paring.system.files import write_bytes, write_text
from paring.targets.target import Runner, Timing
from paring.tasks import imitates, part_of

_MOST_CLIPPED = 0.2
_CACHED_VALUES = 200_000  # of the input, for each thread: one image of 224 pixels
_ALSO_KEPT = ("accuracy", "auc", "snr", "cosine", "map50", "map_small", "map_medium", "map_large")
"""Beside the metric, where the task gives them."""


def _sizes(path: Path) -> dict[str, int]:
    content = path.read_bytes()
    return {"bytes": len(content), "zipped_bytes": len(zlib.compress(content))}


def _in_pieces(job: Job, file: Runner) -> Callable[[Any], Any]:
    """Return the file's `predict`, which takes a large batch a few samples at a time, so that they stay in the cache.

    With ranges that are found on each batch, the result would depend on that, so the batch then stays whole.
    """
    if not file.keeps_samples_apart or job.config["quant"].get("activation_quantize_type") == "abs_max":
        return file.predict

    def predict(inputs: Any) -> Any:
        if not isinstance(inputs, Tensor):
            return file.predict(inputs)
        samples = max(_CACHED_VALUES * torch.get_num_threads() // inputs[0].numel(), 1)
        pieces = [file.predict(piece) for piece in inputs.split(samples)]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    return predict


class _Recomputed:
    """Outputs that are too many to keep, as a language model's logits are. Each pass computes them again."""

    def __init__(self, predict: Callable[[Any], Any], data: Data) -> None:
        self.predict, self.data = predict, data

    def __iter__(self) -> Iterator[Any]:
        return (self.predict(inputs) for inputs, _ in self.data.evaluation("test"))


def _outputs(job: Job, predict: Callable[[Any], Any]) -> Iterable[Any]:
    data = job.data
    if data.task["kind"] == "causal_lm":
        return _Recomputed(predict, data)
    outputs = (predict(inputs) for inputs, _ in data.evaluation("test"))
    return Spool((map_tensors(lambda _, y: y.cpu(), output) for output in outputs), job.scratch)


def _targets(data: Data, split: str) -> Spool[Any]:
    """Without labels, any class will do: only the comparisons are reported."""
    return Spool(target * 0 if split in data.unlabelled else target for _, target in data.evaluation(split))


def _torch_scores(job: Job, model: nn.Module, targets: Spool[Any], file: Iterable[Any]) -> Figures:
    """With the agreement of the model and its `file`."""
    faster_layout(model.to(job.device).eval(), job.data.example)
    with torch.no_grad(), without_tf32():
        outputs = (call(model, inputs) for inputs, _ in job.data.evaluation("test"))
        scores = evaluate(job.task(), outputs, targets, file)
    model.cpu()
    return scores


def _warn(message: str) -> None:
    warnings.warn(message, ParingWarning, stacklevel=2)


def _warn_if_swamped(model: nn.Module, inputs: Inputs) -> None:
    clipped = clipped_shares(model, inputs)
    if swamped := [name.partition(".activations")[0] for name, share in clipped.items() if share > _MOST_CLIPPED]:
        _warn(
            f"up to {max(clipped.values()):.0%} of the activations at {name_some(dict.fromkeys(swamped), 3)} lie far "
            "beyond their range, as when training has diverged: lower optim.lr, or set trainer.gradient_clip_val"
        )


def _timed(job: Job, batch: Inputs, dense: Path, files: Files) -> tuple[Figures, Figures]:
    """The dense file's figures and the exported one's. They are empty if this machine cannot time the target."""
    settings, paths = job.config["export"], [dense, files.plain, *filter(None, [files.packed])]
    threads, seconds = settings["latency_threads"], settings["latency_seconds"]
    timings = job.target.time(paths, batch, threads=threads, seconds=seconds, progress=job.bars)
    if timings is None:
        return {}, {}

    def figures(timing: Timing) -> Figures:
        if timing.peak_bytes is None:
            return {"latency_ms": timing.ms}
        throughput = 1000 * settings["latency_batch"] / timing.ms
        return {"latency_ms": timing.ms, "samples_per_second": throughput, "peak_bytes": timing.peak_bytes}

    low, high = timings[paths.index(files.shipped)].speedup_range(timings[0])
    others = {"packed_latency_ms": timings[-1].ms, "speedup_low": low, "speedup_high": high}
    return figures(timings[0]), figures(timings[1]) | others


def _load_costs(files: Files) -> Figures:
    packed = {} if files.packed is None else files.load_costs[files.packed]
    return files.load_costs[files.plain] | {f"packed_{key}": value for key, value in packed.items()}


def _dynamic_sizes(config: Config, data: Data, names: Sequence[str]) -> dict[str, dict[str, int]]:
    """The largest size of each dynamic axis, or 0 where the data does not tell it."""
    found: dict[str, Any] = dict(zip(names, data.dynamic_axes, strict=False))
    wanted = config["export"]["dynamic_axes"] or found
    return {
        name: {str(axis): data.largest.get(axes[axis], 0) if isinstance(axes, dict) else 0 for axis in axes}
        for name, axes in wanted.items()
        if name in names and axes
    }


def run_fields(job: Job) -> Summary:
    """The part of a summary that says what was run."""
    record, config, data = job.record, job.config, job.data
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
        "environment": environment(record.threads, device_name(job.device)),
    }


def export_and_measure(job: Job, checkpoint: Checkpoint) -> tuple[Summary, History]:
    """Write the run's files, and return its summary and its training history."""
    config, settings, data, folder, target = job.config, job.config["export"], job.data, job.folder, job.target
    model, dense = compressed_model(job.build, checkpoint).eval(), unpacked(job.build, checkpoint["paring"]["dense"])
    task, sample, progress = job.task(), data.typical, partial(job.bars, "Verifying")
    example = of_size(model, sample, 1)
    progress(0, 4)
    try:
        export_safetensors(model, folder.path / "model.safetensors")
        if hasattr(source := part_of(data.task["kind"], "source"), "save_beside"):
            source.save_beside(config, data, dense, plain_state(model), folder.path)
    except NoPlainWeightsError as error:
        _warn(f"model.safetensors was not written, since {error}")
    with exporting(f"\nThe trained model is safe in {folder.checkpoint}"):
        files = write_files(job, model, dense_path := dense_file(job, dense))
        progress(1, 4)
        zipping = ThreadPoolExecutor(1)  # zlib releases the GIL
        sizes = zipping.map(_sizes, (dense_path, files.plain))
        zipping.shutdown(wait=False)
        file, dense_export = target.open(path := files.plain), target.open(dense_path)
        shipped, dense_shipped = (_outputs(job, _in_pieces(job, session)) for session in (file, dense_export))
    progress(2, 4)
    validation = {
        stage: evaluate(task, (_in_pieces(job, session)(x) for x, _ in data.evaluation("val")), _targets(data, "val"))[
            task.metric.name
        ]
        for stage, session in (("dense", dense_export), ("exported", file))
        if "val" not in data.unlabelled
    }
    targets = _targets(data, "test")
    compressed = _torch_scores(job, model, targets, shipped)
    agreements = {path.name: compressed["agreement"]}
    if settings["min_agreement"] is not None:  # the dense file has passed its own check, on fewer samples
        agreements["the dense export"] = _torch_scores(job, dense, targets, dense_shipped)["agreement"]
    exported, baseline = evaluate(task, shipped, targets, dense_shipped), evaluate(task, dense_shipped, targets)
    dense_sizes, file_sizes = sizes  # which must be done before anything is timed
    progress(3, 4)
    dense_times, times = _timed(job, of_size(model, sample, settings["latency_batch"]), dense_path, files)
    progress(4, 4)

    for name, share in agreements.items():
        if share < (settings["min_agreement"] or 0):
            _warn(f"{name} agrees with PyTorch on only {share:.2%} of the test samples, below export.min_agreement")
    labelled = "test" not in data.unlabelled
    _warn_if_swamped(model, sample)

    def scored(scores: Mapping[str, float]) -> dict[str, float]:
        found = {name: value for name, value in scores.items() if name in (*_ALSO_KEPT, task.metric.name)}
        return {**found, "score": scores[task.metric.name]} if labelled else {}

    if hasattr(task, "picture") and task.metric.name in PICTURES:
        images = (inputs for inputs, _ in data.evaluation("test"))
        if (picture := task.picture(images, targets, dense_shipped, shipped)) is not None:
            picture.save(stream := io.BytesIO(), "PNG")
            write_bytes(folder.path / PICTURES[task.metric.name][0], stream.getvalue())

    drop = paired_drop(task, shipped, dense_shipped, targets) if labelled else {}
    by_class = [class_scores(task, outputs, targets) if labelled else {} for outputs in (dense_shipped, shipped)]
    layers, macs = describe_layers(model), layer_macs(model, example)[1]
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    rounds = [dict(point) for state in checkpoint.get("callbacks", {}).values() for point in state.get("rounds", ())]
    if labelled:
        blocks = [scores_by_block(task, shipped, targets)["blocks"], *(point.pop("blocks") for point in rounds)]
        write_text(folder.path / BLOCKS, json.dumps(blocks))
    batches = data.in_batches_of(config["data"].get("tuning_batch_size")).batch_count("train")
    per_step = (
        data.size("train") / batches * config["trainer"]["accumulate_grad_batches"] * world_size(config["trainer"])
    )
    inputs = dict(zip(file.names, tensors_in(example).values(), strict=False))
    summary: Summary = {
        **run_fields(job),
        "steps": checkpoint["global_step"],
        "train_seconds": monitor["seconds"],
        "method_seconds": monitor["seconds"] + checkpoint["paring"].get("seconds", 0.0),
        "samples_seen": round(checkpoint["global_step"] * per_step),
        "rounds": rounds,
        "metric": cast(MetricName, task.metric.stored()),
        "classes": data.classes,
        "class_counts": data.class_counts,
        "dense": {
            **scored(baseline),
            "macs": layer_macs(dense, example)[1],
            **dense_sizes,
            **dense_times,
        },
        "compressed": {
            **scored(compressed),
            "macs": macs,
            "sparsity": zero_share(layers),
        },
        "exported": {
            **scored(exported),
            **as_reported(drop, data.size("test")),
            "agreement": compressed["agreement"],
            "dense_agreement": exported["agreement"],
            "divergence": exported["divergence"],
            **file_sizes,
            "packed_bytes": (files.packed or path).stat().st_size,
            **times,
            **_load_costs(files),
            **files.written.figures,
            **file.count_layers(),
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
            "name": files.shipped.name,
            "bytes": files.shipped.stat().st_size,
            "smallest": (files.packed or path).name,
            "axes": _dynamic_sizes(config, data, file.names),
            "target": config["target"],
            "measured_in": target.runs_in,
            "inputs": {name: list(x.shape) for name, x in inputs.items()},
            "types": {name: str(x.dtype).removeprefix("torch.") for name, x in inputs.items()},
            "outputs": {name: list(y.shape) for name, y in file.predict(example).items()},
        },
        "kernels": files.written.kernels,
        "coverage": compressed_share(model),
        "layers": layers,
        "skipped": skipped_layers(model),
        "remarks": recipe_of(model).get("remarks", []),
    }
    if files.written.graph_shapes is not None:
        summary["file"]["graph_shapes"] = files.written.graph_shapes
    skills = (task.skill(dense_shipped, targets), task.skill(shipped, targets)) if labelled else None
    summary["objections"] = objections_to(summary, skills, has_labels=not imitates(data.task))
    if not data.has_classes:
        del summary["classes"], summary["class_counts"]
    return summary, monitor["history"]
