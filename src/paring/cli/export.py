"""`paring export`, which writes a runtime's file and plain PyTorch weights from a checkpoint.

The target is the runtime that the file is for. A `_target_` in a config is something else: the name of code to call.
Overrides are the KEY=VALUE words of the command line. A record is what a run stores of itself, with its config.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring import migrations
from paring.config.code_keys import code_keys
from paring.config.plugins import target_of
from paring.config.schema import Config
from paring.config.validation import import_plugins
from paring.config.words import Overrides, key_of, plugins_named
from paring.data.tables.tokens import load_tokenizer, save_tokenizer
from paring.errors import NoPlainWeightsError, ParingError
from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.graph.trees import map_tensors
from paring.layers.checkpoints import Checkpoint, restore
from paring.layers.recipe import format_of, recipe_of, runtime_of
from paring.layers.safetensors_file import export_safetensors
from paring.plugins.registry import TARGETS, TASKS, usual_task
from paring.recipes.composition import Request, config_for, hydra_for
from paring.recipes.resumption import with_overrides
from paring.reports.terminal import say, warn
from paring.reports.verdict import show_kernels
from paring.run.shipping.files import LEAST_SAVING
from paring.run.storage.folder import TOKENIZER_FILES, WEIGHTS, RunFolder, folder_around, model_files
from paring.run.storage.records import Record
from paring.run.stored import compressed_model, model_config, read_stored
from paring.run.workload import configured_model
from paring.system.manifest import Manifest
from paring.system.user_code import call_target
from paring.targets.backend import backend_of
from paring.targets.graphs import ExportOptions, list_graphs_in_metadata
from paring.tasks.choice import handler_of

_USUAL_TOKENS = 128  # the length of a typical text, unless the run's texts all have one length
_EXAMPLE_SAMPLES = 8


def _model_and_config(checkpoint: Checkpoint, record: Record | None, overrides: Overrides) -> tuple[nn.Module, Config]:
    """Build the compressed model in a checkpoint, and return it with the config to export it with.

    If the `record` of its run says how the model was built, that part of the stored config is used. Any code that it
    names must be named again in the overrides, since a checkpoint never chooses code to run. Otherwise the model came
    from the user's own Trainer or from `paring.compress`, and the overrides must name the callable that builds it.
    """
    if record and record.config.model.kind != "given":  # a "given" model was passed as an object, and not built
        task = record.config.task
        # A config from an older version of Paring names no target.
        target = record.config.get("target", migrations.FORMER_DEFAULT_TARGET)
        # Dropping the data, the methods and the logger spares the user from naming code that the export would not use.
        record.config = model_config(record.config).changed(target=target)
        # The task stays if it names code that becomes part of the model, as a detector's `decode` does. The `_target_`
        # of a custom task is no part of the model.
        if code_keys({"task": task}) and "_target_" not in task:
            record.config.task = task
        request = Request("train", list(overrides))  # the overrides are those of `paring train`
        with hydra_for(request) as hydra:
            config = with_overrides(hydra, request, record)
        # Build the dense model, and then give it the checkpoint's compressed structure and weights.
        return compressed_model(configured_model(config, checkpoint["paring"]["input"]), checkpoint), config
    if "model._target_" not in map(key_of, overrides):
        raise ParingError("this checkpoint is of your own model; name the callable that builds it: model._target_=...")
    config = config_for(Request("train", ["model=custom", *overrides]))
    model = call_target(config.model["_target_"], "model._target_", config.model.arguments, {})
    restore(model, checkpoint)
    return model, config


def _parse_shape(text: str) -> list[int]:
    sizes = text.split(",")
    if not all(size.strip().isdigit() for size in sizes):
        raise ParingError("give the shape of one input sample, as in --input-shape 3,32,32")
    return list(map(int, sizes))


def _random_example(model: nn.Module, shape: list[int], stored_example: Inputs | None) -> Inputs:
    """Return an example input that is filled with random floats, and refuse it if the model cannot take it.

    The example has the structure of `stored_example`, whose integer tensors it keeps. If the checkpoint has stored no
    example, it is one batch of samples of this `shape`.
    """
    generator = torch.Generator().manual_seed(0)
    example: Inputs = map_tensors(
        lambda _, x: torch.randn(x.shape, generator=generator) if x.is_floating_point() else x,
        torch.empty(_EXAMPLE_SAMPLES, *shape) if stored_example is None else stored_example,
    )
    try:
        probe(model, example)  # one forward pass
    except (RuntimeError, AssertionError) as error:
        raise ParingError(f"the model cannot take inputs of shape {shape}: {error}") from error
    return example


def _export_options(config: Config, input_record: Mapping[str, Any], target: str) -> ExportOptions:
    """Return the export's options for the input that a checkpoint has recorded.

    The length of a text becomes a dynamic axis, unless the user has set `export.dynamic_axes`.
    """
    metadata = {key: input_record[key] for key in ("classes", "preprocessing", "task") if key in input_record}
    options = ExportOptions(
        metadata={**metadata, "target": target},
        dynamic_axes=config.export.dynamic_axes,
        largest=config.export.largest or {},  # the largest size that the file must take along each dynamic axis
        weight_storage=config.export.weight_storage,
        batch_size=config.export.latency_batch,
        suppression=input_record.get("task", {}).get("suppression"),  # a detector's non-maximum suppression
    )
    preprocessing = input_record.get("preprocessing", {})
    # Separate texts are cut at `max_length`. Running text comes in windows that all have the `sequence_length`.
    max_length = preprocessing.get("max_length") or preprocessing.get("sequence_length")
    if max_length is None or options.dynamic_axes is not None:
        return options
    usual_length = max_length if "sequence_length" in preprocessing else min(max_length, _USUAL_TOKENS)
    axes = {name: {1: "length"} for name in input_record["example"]}  # axis 1 of each input counts the tokens
    largest = {"length": max_length, **options.largest}
    return replace(options, dynamic_axes=axes, largest=largest, usual={"length": usual_length})


def export_command(path: Path, overrides: Overrides, out: Path | None, input_shape: str | None) -> None:
    """Write the target's file and the weights for PyTorch, from a checkpoint or a run's folder.

    They go into `out`. `input_shape`, such as "3,32,32", replaces the shape of one sample that the checkpoint holds.
    """
    checkpoint = read_stored(path)
    paring_part = checkpoint["paring"]  # the checkpoint's other keys are Lightning's
    input_record = paring_part.get("input", {})  # the model's input shape, preprocessing, classes and task
    import_plugins(plugins_named(overrides))
    record = None
    if "run" in paring_part:
        record = Record.from_stored(paring_part["run"])
        target = target_of(record.config)
        if not target.holds_graph:  # its runtime loads only weights, and brings its own code for the model
            raise ParingError(
                f"this model has no graph to export; its run leaves {target.file_name}, which {target.title} loads"
            )
    shape = input_record.get("shape")
    if input_shape is not None or shape is None:
        shape = _parse_shape(input_shape or "")  # with no shape from either, "" raises the error that asks for one
    model, config = _model_and_config(checkpoint, record, overrides)

    if out is None:
        out = folder_around(path) / "export"
    elif RunFolder(out).summary.exists():
        raise ParingError(f"{out} holds a finished run, whose files will not be overwritten; choose another --out")
    manifest = Manifest(out)  # knows which files there are Paring's, so that none of the user's is overwritten
    model_file_names = model_files(TARGETS.values())
    has_tokenizer = "tokenizer" in input_record.get("preprocessing", {})
    tokenizer_file_names = [file.name for file in out.glob(TOKENIZER_FILES)] if has_tokenizer else []
    manifest.require_free(model_file_names + tokenizer_file_names, "choose another --out")
    if paring_part.get("trained") is False:  # a checkpoint that lacks the key gets no warning
        warn(f"this checkpoint is from step {checkpoint['global_step']}, before the end of its training")

    example = _random_example(model, shape, input_record.get("example"))
    # A quantized model is exported for the target that it was quantized for.
    target = TARGETS[runtime_of(model) if "quant" in recipe_of(model) else config.target]
    options = _export_options(config, input_record, target.name)
    backend = backend_of(target, format_of(model))
    if limitation := backend.limitation():
        say(limitation)
    # A task that is not registered has the usual one graph.
    task_name = input_record.get("task", {}).get("kind")
    handler = handler_of(task_name if task_name in TASKS else usual_task("any").name)
    graphs = list_graphs_in_metadata(handler.graphs_of(model, example, options))
    model_file_names += map(target.file_for, graphs)
    manifest.claim(model_file_names)  # notes these names as Paring's
    artifact = backend.write(graphs, out)
    # Now that the new files have passed their check, those of an earlier export go, whichever target they were for.
    written_names = {file.name for file in artifact.files.values()}
    Manifest(out).remove(name for name in model_file_names if name not in written_names)
    # This is a smaller copy of the file, or None if the target has none that saves the share `LEAST_SAVING`.
    packed_file = backend.write_packed(artifact.path, example, LEAST_SAVING) if len(graphs) == 1 else None
    try:
        export_safetensors(model, out / WEIGHTS)
    except NoPlainWeightsError as error:
        warn(f"{WEIGHTS} was not written, since {error}")
    if has_tokenizer:
        try:
            save_tokenizer(load_tokenizer(str(folder_around(path).absolute()), pads=False), out)
        except ParingError:
            warn("the run's folder does not hold its tokenizer, so none is saved beside the file")

    figures = artifact.written.figures  # what was measured while the file was written and checked
    show_kernels(artifact.written.kernels, figures)
    paths = [str(file) for file in (*artifact.files.values(), packed_file, out / WEIGHTS) if file and file.exists()]
    say(f"Wrote {', '.join(paths)}")
    say(f"On random inputs, the output of {backend.runs_in} is {figures['error']:.2%} from PyTorch's.")
