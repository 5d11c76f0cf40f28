"""`paring export`."""

from collections.abc import Sequence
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
from paring.config.words import key_of, plugins_named
from paring.data.tables.tokens import load_tokenizer, save_tokenizer
from paring.errors import ParingError
from paring.graph.calls import probe
from paring.graph.trees import map_tensors
from paring.layers.checkpoints import Checkpoint, restore
from paring.layers.recipe import format_of, recipe_of, runtime_of
from paring.layers.safetensors_file import export_safetensors
from paring.plugins.registry import TARGETS
from paring.recipes.composition import Request, config_for, hydra_for
from paring.recipes.resumption import with_overrides
from paring.reports.terminal import say, warn
from paring.reports.verdict import show_kernels
from paring.run.storage.folder import TOKENIZER_FILES, WEIGHTS, RunFolder, model_files
from paring.run.storage.records import Record
from paring.run.stored import compressed_model, model_config, read_stored
from paring.run.workload import configured_model
from paring.system.manifest import Manifest
from paring.system.user_code import call_target
from paring.targets.backend import backend_of
from paring.targets.graphs import ExportOptions, Graph

_USUAL_TOKENS = 128


def _model_and_settings(stored: Checkpoint, overrides: Sequence[str]) -> tuple[nn.Module, Config]:
    if "run" in stored["paring"] and stored["paring"]["run"]["config"]["model"]["kind"] != "given":
        request, record = Request("train", list(overrides)), Record.from_stored(stored["paring"]["run"])
        own = record.config.task
        builds_the_model = bool(code_keys({"task": own})) and "_target_" not in own  # as a detector's `decode` does
        with hydra_for(request) as hydra:
            target = record.config.get("target", migrations.FIRST_TARGET)
            record.config = model_config(record.config).changed(target=target)
            if builds_the_model:
                record.config.task = own
            config = with_overrides(hydra, request, record)
        return compressed_model(configured_model(config, stored["paring"]["input"]), stored), config
    if "model._target_" not in map(key_of, overrides):
        raise ParingError("this checkpoint is of your own model; name the callable that builds it: model._target_=...")
    config = config_for(Request("train", ["model=custom", *overrides]))
    model = call_target(config.model["_target_"], "model._target_", config.model.arguments, {})
    restore(model, stored)
    return model, config


def _copy_tokenizer(source: Path, out: Path) -> None:
    try:
        save_tokenizer(
            load_tokenizer(str((source if source.is_dir() else source.parent.parent).absolute()), pads=False), out
        )
    except ParingError:
        warn("the run's folder does not hold its tokenizer, so none is saved beside the file")


def export_command(path: Path, overrides: Sequence[str], out: Path | None, input_shape: str | None) -> None:
    stored = read_stored(path)
    source: dict[str, Any] = dict(stored["paring"].get("input", {}))
    import_plugins(plugins_named(overrides))
    if "run" in stored["paring"]:
        own = target_of(Record.from_stored(stored["paring"]["run"]).config)
        if own.weights_only:
            raise ParingError(
                f"this model has no graph to export; its run leaves {own.file_name}, which {own.title} loads"
            )
    shape, outline = source.pop("shape", None), source.pop("example", None)
    if input_shape is not None or shape is None:
        if not all(size.strip().isdigit() for size in (input_shape or "").split(",")):
            raise ParingError("give the shape of one input sample, as in --input-shape 3,32,32")
        shape = [int(size) for size in (input_shape or "").split(",")]
    model, config = _model_and_settings(stored, overrides)
    if out is None:
        out = (
            path if path.is_dir() else path.parent.parent if path.parent.name == "checkpoints" else path.parent
        ) / "export"
    elif RunFolder(out).summary.exists():
        raise ParingError(f"{out} holds a finished run, whose files will not be overwritten; choose another --out")
    manifest, names = Manifest(out), model_files(TARGETS.values())
    tokenizer = (
        [path.name for path in out.glob(TOKENIZER_FILES)] if "tokenizer" in source.get("preprocessing", {}) else []
    )
    manifest.require_free([*names, *tokenizer], "choose another --out")
    if stored["paring"].get("trained") is False:
        warn(f"this checkpoint is from step {stored['global_step']}, before the end of its training")
    generator = torch.Generator().manual_seed(0)
    example = map_tensors(
        lambda _, x: torch.randn(x.shape, generator=generator) if x.is_floating_point() else x,
        torch.empty(8, *shape) if outline is None else outline,
    )
    try:
        probe(model, example)
    except (RuntimeError, AssertionError) as error:
        raise ParingError(f"the model cannot take inputs of shape {shape}: {error}") from error
    described, settings = source.get("preprocessing", {}), config.export
    options = ExportOptions(
        dynamic_axes=settings.dynamic_axes,
        weight_storage=settings.weight_storage,
        batch_size=settings.latency_batch,
        suppression=source.get("task", {}).get("suppression"),
    )
    if "tokenizer" in described and options.dynamic_axes is None:
        most = described.get("max_length") or described["sequence_length"]
        lengths = {"length": most if "sequence_length" in described else min(most, _USUAL_TOKENS)}
        options = replace(
            options, dynamic_axes={name: {1: "length"} for name in outline}, largest={"length": most}, usual=lengths
        )
    target = TARGETS[runtime_of(model) if "quant" in recipe_of(model) else config.target]
    backend = backend_of(target, format_of(model))
    if limitation := backend.limitation():
        say(limitation)
    manifest.claim(names)
    manifest.remove(names)
    described_by: dict[str, Any] = {key: source[key] for key in ("classes", "preprocessing", "task") if key in source}
    options = replace(options, metadata={**described_by, "target": target.name})
    artifact = backend.write({"model": Graph(model, example, options)}, out)
    paths = [artifact.path, *filter(None, [backend.write_packed(artifact.path, example, 0.1)]), out / WEIGHTS]
    export_safetensors(model, paths[-1])
    if "tokenizer" in described:
        _copy_tokenizer(path, out)
    figures = artifact.written.figures
    show_kernels(artifact.written.kernels, figures)
    say(f"Wrote {', '.join(map(str, paths))}")
    say(f"On random inputs, the output of {backend.runs_in} is {figures['error']:.2%} from PyTorch's.")
