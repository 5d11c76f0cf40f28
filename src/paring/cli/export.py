"""`paring export`."""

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
from paring.errors import ParingError
from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.graph.trees import map_tensors
from paring.layers.checkpoints import Checkpoint, restore
from paring.layers.recipe import format_of, recipe_of, runtime_of
from paring.layers.safetensors_file import export_safetensors
from paring.plugins.registry import TARGETS
from paring.recipes.composition import Request, config_for, hydra_for
from paring.recipes.resumption import with_overrides
from paring.reports.terminal import say, warn
from paring.reports.verdict import show_kernels
from paring.run.shipping.files import LEAST_SAVING
from paring.run.storage.folder import TOKENIZER_FILES, WEIGHTS, RunFolder, model_files
from paring.run.storage.records import Record
from paring.run.stored import compressed_model, model_config, read_stored
from paring.run.workload import configured_model
from paring.system.manifest import Manifest
from paring.system.user_code import call_target
from paring.targets.backend import backend_of
from paring.targets.graphs import ExportOptions, Graph

_USUAL_TOKENS = 128  # the length of a typical text, unless the run's texts all have one length
_EXAMPLE_SAMPLES = 8


def _model_and_settings(stored: Checkpoint, overrides: Overrides) -> tuple[nn.Module, Config]:
    """Return the checkpoint's model, and the config to export it with."""
    section = stored["paring"]
    if "run" in section and section["run"]["config"]["model"]["kind"] != "given":
        request = Request("train", list(overrides))
        record = Record.from_stored(section["run"])
        own = record.config.task
        builds_the_model = bool(code_keys({"task": own})) and "_target_" not in own  # as a detector's `decode` does
        with hydra_for(request) as hydra:
            target = record.config.get("target", migrations.FIRST_TARGET)
            record.config = model_config(record.config).changed(target=target)
            if builds_the_model:
                record.config.task = own
            config = with_overrides(hydra, request, record)
        return compressed_model(configured_model(config, section["input"]), stored), config
    if "model._target_" not in map(key_of, overrides):
        raise ParingError("this checkpoint is of your own model; name the callable that builds it: model._target_=...")
    config = config_for(Request("train", ["model=custom", *overrides]))
    model = call_target(config.model["_target_"], "model._target_", config.model.arguments, {})
    restore(model, stored)
    return model, config


def _copy_tokenizer(source: Path, out: Path) -> None:
    """Save the tokenizer of a run, given by its folder or its checkpoint, into `out`."""
    folder = source if source.is_dir() else source.parent.parent
    try:
        save_tokenizer(load_tokenizer(str(folder.absolute()), pads=False), out)
    except ParingError:
        warn("the run's folder does not hold its tokenizer, so none is saved beside the file")


def _parse_shape(text: str) -> list[int]:
    sizes = text.split(",")
    if not all(size.strip().isdigit() for size in sizes):
        raise ParingError("give the shape of one input sample, as in --input-shape 3,32,32")
    return list(map(int, sizes))


def _default_folder(path: Path) -> Path:
    """Return the folder `export` in the run's folder, or else beside the checkpoint."""
    if path.is_dir():
        return path / "export"
    if path.parent.name == "checkpoints":
        return path.parent.parent / "export"
    return path.parent / "export"


def _random_example(model: nn.Module, shape: list[int], outline: Inputs | None) -> Inputs:
    """Return the stored `outline`, or else a batch of this shape, with random floats. Refuse it if the model does."""
    generator = torch.Generator().manual_seed(0)
    example: Inputs = map_tensors(
        lambda _, x: torch.randn(x.shape, generator=generator) if x.is_floating_point() else x,
        torch.empty(_EXAMPLE_SAMPLES, *shape) if outline is None else outline,
    )
    try:
        probe(model, example)
    except (RuntimeError, AssertionError) as error:
        raise ParingError(f"the model cannot take inputs of shape {shape}: {error}") from error
    return example


def _export_options(config: Config, source: Mapping[str, Any], target: str) -> ExportOptions:
    """Return the options for the input that `source` describes. A text's length is dynamic, unless axes are given."""
    metadata = {key: source[key] for key in ("classes", "preprocessing", "task") if key in source}
    options = ExportOptions(
        metadata={**metadata, "target": target},
        dynamic_axes=config.export.dynamic_axes,
        weight_storage=config.export.weight_storage,
        batch_size=config.export.latency_batch,
        suppression=source.get("task", {}).get("suppression"),
    )
    preprocessing = source.get("preprocessing", {})
    if "tokenizer" not in preprocessing or options.dynamic_axes is not None:
        return options
    most = preprocessing.get("max_length") or preprocessing["sequence_length"]
    usual = most if "sequence_length" in preprocessing else min(most, _USUAL_TOKENS)
    axes = {name: {1: "length"} for name in source["example"]}
    return replace(options, dynamic_axes=axes, largest={"length": most}, usual={"length": usual})


def export_command(path: Path, overrides: Overrides, out: Path | None, input_shape: str | None) -> None:
    """Write the target's file and the weights for PyTorch, from a checkpoint or a run's folder."""
    stored = read_stored(path)
    section = stored["paring"]
    source: Mapping[str, Any] = section.get("input", {})
    import_plugins(plugins_named(overrides))
    if "run" in section:
        own = target_of(Record.from_stored(section["run"]).config)
        if own.weights_only:
            raise ParingError(
                f"this model has no graph to export; its run leaves {own.file_name}, which {own.title} loads"
            )
    shape = source.get("shape")
    if input_shape is not None or shape is None:
        shape = _parse_shape(input_shape or "")
    model, config = _model_and_settings(stored, overrides)

    if out is None:
        out = _default_folder(path)
    elif RunFolder(out).summary.exists():
        raise ParingError(f"{out} holds a finished run, whose files will not be overwritten; choose another --out")
    manifest = Manifest(out)
    names = model_files(TARGETS.values())
    has_tokenizer = "tokenizer" in source.get("preprocessing", {})
    tokenizer_names = [file.name for file in out.glob(TOKENIZER_FILES)] if has_tokenizer else []
    manifest.require_free(names + tokenizer_names, "choose another --out")
    if section.get("trained") is False:
        warn(f"this checkpoint is from step {stored['global_step']}, before the end of its training")

    example = _random_example(model, shape, source.get("example"))
    target = TARGETS[runtime_of(model) if "quant" in recipe_of(model) else config.target]
    options = _export_options(config, source, target.name)
    backend = backend_of(target, format_of(model))
    if limitation := backend.limitation():
        say(limitation)
    manifest.claim(names)
    manifest.remove(names)
    artifact = backend.write({"model": Graph(model, example, options)}, out)
    twin = backend.write_packed(artifact.path, example, LEAST_SAVING)
    export_safetensors(model, out / WEIGHTS)
    if has_tokenizer:
        _copy_tokenizer(path, out)

    figures = artifact.written.figures
    show_kernels(artifact.written.kernels, figures)
    paths = [str(file) for file in (artifact.path, twin, out / WEIGHTS) if file]
    say(f"Wrote {', '.join(paths)}")
    say(f"On random inputs, the output of {backend.runs_in} is {figures['error']:.2%} from PyTorch's.")
