"""Exporting a finished model, and measuring its file beside the dense baseline's.

An export gives `files.plain`, and perhaps a packed copy of it. `files.smallest` is that copy, or else the plain file.
`files.shipped` is whichever of the two the user is told to deploy. An `Artifact` is one such exported model.
The dense model is the uncompressed one. `Compressed` holds the compressed model, the dense one, and the run's context.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from torch import nn

from paring.config.schema import world_size
from paring.errors import NoPlainWeightsError, name_some, warn
from paring.graph.devices import device_name
from paring.graph.inputs import Inputs
from paring.layers.accounts import clipped_shares, zero_share
from paring.layers.safetensors_file import export_safetensors
from paring.records.summaries import Figures, MetricName, Summary
from paring.run.context import RunContext
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.files import Files, exporting, graphs_of, write_files
from paring.run.shipping.objections import reasons_not_to_ship
from paring.run.shipping.scores import HeldOutScores, split_of, validation_scores
from paring.run.storage.folder import WEIGHTS
from paring.run.storage.provenance import environment
from paring.run.storage.records import FORMAT
from paring.system.digests import cache_key
from paring.targets.artifact import Artifact
from paring.targets.timing import Timing

_MOST_CLIPPED = 0.2  # if more than this share of an activation's values is clipped, training has probably diverged


def _write_weights(compressed: Compressed) -> None:
    """Write the weights for PyTorch, beside the file for the runtime."""
    run = compressed.run
    try:
        export_safetensors(compressed.model, run.folder.path / WEIGHTS)
        run.handler.save_beside(run.config, run.data.as_read, compressed.dense, compressed.model, run.folder.path)
    except NoPlainWeightsError as error:
        warn(f"model.safetensors was not written, since {error}")


def _warn_if_clipped(model: nn.Module, inputs: Inputs) -> None:
    """Warn if the quantizers clip a large share of some activation's values."""
    clipped = clipped_shares(model, inputs)
    # A quantizer's name is its layer's name, followed by ".activations" and more.
    layers = [name.partition(".activations")[0] for name, share in clipped.items() if share > _MOST_CLIPPED]
    if layers:
        warn(
            f"up to {max(clipped.values()):.0%} of the activations at {name_some(dict.fromkeys(layers), 3)} lie far "
            "beyond their range, as when training has diverged: lower optim.lr, or set trainer.gradient_clip_val"
        )


def _time_files(run: RunContext, batch: Inputs, dense: Artifact, files: Files) -> tuple[Figures, Figures]:
    """Return the timing figures of the dense file and of the exported ones, or empty ones if nothing can time them.

    The exported latency is that of the plain file, but the interval of the speed-up is that of the file to ship.
    """
    settings = run.config.export
    artifacts = list(dict.fromkeys([dense, files.plain, files.smallest]))  # the last two may be the same
    timings = run.backend.time(
        artifacts, batch, threads=settings.latency_threads, seconds=settings.latency_seconds, progress=run.bars
    )
    if timings is None:
        return {}, {}

    def figures(timing: Timing) -> Figures:
        memory = {} if timing.peak_bytes is None else {"peak_bytes": timing.peak_bytes}
        return {"latency_ms": timing.ms, **timing.figures, **memory}

    dense_timing, plain_timing, *_ = timings
    low, high = timings[artifacts.index(files.shipped)].speedup_range(dense_timing)
    # The last timing is that of `files.smallest`.
    others = {"packed_latency_ms": timings[-1].ms, "speedup_low": low, "speedup_high": high}
    return figures(dense_timing), figures(plain_timing) | others


def _dynamic_sizes(run: RunContext, names: Collection[str]) -> dict[str, dict[str, int]]:
    """Return the largest size of the dynamic axes of the inputs in `names`, or 0 where the data does not tell it.

    An example is {"input_ids": {"1": 128}}.
    """
    # Each input has either {axis: its name} or a list of axes. The data knows the largest size only by an axis's name.
    by_input: dict[str, Any] = run.config.export.dynamic_axes or dict(zip(names, run.data.dynamic_axes, strict=False))
    largest = {**run.data.largest, **(run.config.export.largest or {})}
    return {
        name: {str(axis): largest.get(axes[axis], 0) if isinstance(axes, dict) else 0 for axis in axes}
        for name, axes in by_input.items()
        if name in names and axes
    }


def _file_entry(run: RunContext, model: nn.Module, files: Files) -> Any:
    """Return what the summary says of the file to ship."""
    graphs = graphs_of(run, model, samples=0)  # nothing is exported here, so no samples are needed to check a file
    # If the model is exported as several graphs, the file is the first one's, and so takes that graph's example.
    example = run.sample(model, size=1) if len(graphs) == 1 else next(iter(graphs.values())).example
    description = files.plain.description(example)
    entry = {
        "name": files.shipped.path.name,
        "bytes": files.shipped.size,
        "smallest": files.smallest.path.name,
        "axes": _dynamic_sizes(run, description["inputs"]),
        "target": run.config.target,
        "measured_in": run.backend.runs_in,
        **description,
    }
    if len(graphs) > 1:
        entry["graphs"] = {name: path.name for name, path in files.shipped.files.items()}
    if files.plain.written.details:
        entry["details"] = files.plain.written.details
    if files.plain.written.graph_shapes is not None:
        entry["graph_shapes"] = files.plain.written.graph_shapes
    return entry


def _what_was_run(compressed: Compressed) -> Summary:
    """Return the part of a summary that says what was run, and how much work the compression took."""
    run = compressed.run
    record = run.record
    config = run.config
    data = run.data
    # This is the mean size of a batch, since the last one may be smaller.
    batch_size = data.size("train") / data.in_batches_of(config.data.tuning_batch_size).batch_count("train")
    samples_per_step = batch_size * config.trainer.accumulate_grad_batches * world_size(config.trainer)
    return {
        "format": FORMAT,
        "seed": config.seed,
        "test_images": data.size("test"),  # the number of test samples, whether or not they are images
        "preprocessing": data.preprocessing,
        # Digests of the data, the user's code, the config's redacted values, and the files that the config names.
        "identity": {
            "data": data.fingerprint,
            "code": cache_key(record.code),
            "hidden": cache_key(list(record.hidden_values.items())),
            "files": cache_key(record.files),
        },
        "command": record.shell_command(),
        "overrides": record.stored()["overrides"],
        "config": record.stored()["config"],
        "environment": environment(record.threads, device_name(run.device)),
        "steps": compressed.steps,
        "train_seconds": compressed.train_seconds,
        "method_seconds": compressed.train_seconds + compressed.one_off_seconds,
        "samples_seen": round(compressed.steps * samples_per_step),
        # The scores after each round of a method such as IMP. Their "blocks", which are scores on blocks of test
        # samples, go to another file.
        "rounds": [{key: value for key, value in point.items() if key != "blocks"} for point in compressed.rounds],
    }


def export_and_measure(compressed: Compressed) -> Summary:
    """Write the run's files, score and time them beside the dense one, and return the run's summary."""
    run = compressed.run
    model = compressed.model
    settings = run.config.export
    data = run.data
    backend = run.backend
    example = run.sample(model, size=1)
    progress = partial(run.bars, "Verifying")
    progress(0, 4)  # 0 of 4 stages are done
    if run.target.holds_graph:  # otherwise the runtime's own file is a file of weights already
        _write_weights(compressed)
        _warn_if_clipped(model, data.typical)
    checkpoint = run.folder.checkpoint
    with exporting(f"\nThe trained model is safe in {checkpoint}" if checkpoint.exists() else ""):
        dense_file = compressed.dense_file
        dense_macs = backend.macs(compressed.dense, example, dense_file)
        # The dense file keeps its outputs for later. It must run now, since writing may free the dense model's layers.
        for name in ("test", "val"):
            dense_file.run(split_of(run, name))
        files = write_files(run, model, dense_file, compressed.outcomes)
        progress(1, 4)
        # `size_figures` zips a file. zlib releases the GIL, so a thread can do that while the files are scored.
        zipping = ThreadPoolExecutor(1)
        sizes = zipping.map(lambda artifact: artifact.size_figures(), (dense_file, files.plain))
        zipping.shutdown(wait=False)
        test = HeldOutScores(run, dense_file, files.plain)
    progress(2, 4)
    validation = validation_scores(run, dense_file, files.plain)
    simulated = test.of_model(model, files.plain)  # the scores in PyTorch, and the agreement with the file
    if settings.min_agreement is not None:  # the exports were checked when written, but on fewer samples
        scores_by_file = {
            files.plain.path.name: simulated,
            "the dense export": test.of_model(compressed.dense, dense_file),
        }
        for name, scores in scores_by_file.items():
            if scores["agreement"] < settings.min_agreement:
                warn(
                    f"{name} agrees with PyTorch on only {scores['agreement']:.2%} of the test samples, below "
                    "export.min_agreement"
                )
    dense_sizes, file_sizes = sizes  # this waits for the zipping, which must end before anything is timed
    progress(3, 4)
    dense_times, times = _time_files(run, run.sample(model, settings.latency_batch), dense_file, files)
    progress(4, 4)
    test.write_picture()
    # Store what each block of test samples adds to the score, so that two runs can be compared in pairs.
    test.write_sample_blocks([point["blocks"] for point in compressed.rounds if "blocks" in point])
    account = backend.account(model, files.plain)  # what the methods have done to each layer
    summary: Summary = {
        **_what_was_run(compressed),
        "metric": cast(MetricName, test.scorer.metric.stored()),
        "dense": {**test.dense_figures(), "macs": dense_macs, **dense_sizes, **dense_times},
        # "compressed" is the model in PyTorch, and "exported" is its file.
        "compressed": {
            **test.reported(simulated),
            "macs": backend.macs(model, example, files.plain),
            "sparsity": zero_share(account.layers),
        },
        "exported": {
            **test.exported_figures(),
            "agreement": simulated["agreement"],
            **file_sizes,
            "packed_bytes": files.smallest.size,
            **times,
            **files.load_costs,
            **files.plain.written.figures,
            **files.plain.count_layers(),
        },
        "validation": validation,
        "by_class": test.by_class(),
        "file": _file_entry(run, model, files),
        "kernels": files.plain.written.kernels,
        "coverage": account.coverage,
        "layers": account.layers,
        "skipped": account.skipped,
        "remarks": account.remarks,
    }
    if data.has_classes:
        summary["classes"] = data.classes
        summary["class_counts"] = data.class_counts
    if answers := dense_file.sample_answers():  # a language model's continuations of some prompts
        file_answers = files.plain.sample_answers()
        summary["answers"] = [
            {"prompt": prompt, "dense": text, "exported": file_answers.get(prompt, "")}
            for prompt, text in answers.items()
        ]
    elif differing := test.answers():
        summary["answers"] = differing
    # `skills` says how far above chance both files score. A run that `imitates` has the dense outputs as its labels.
    summary["objections"] = reasons_not_to_ship(summary, test.skills(), has_labels=not run.imitates)
    return summary
