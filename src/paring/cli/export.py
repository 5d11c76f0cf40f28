"""`paring export`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.cli.composition import Request, config_for, hydra_for
from paring.cli.resumption import with_overrides
from paring.config import schema
from paring.data.tokens import Encoder
from paring.errors import ParingError
from paring.export.onnx_file import export_onnx
from paring.export.packed_file import export_packed
from paring.export.packing import packed_path
from paring.export.safetensors_file import export_safetensors
from paring.export.targets import TARGETS
from paring.graph.calls import flat_output, probe
from paring.layers.checkpoints import Checkpoint, restore
from paring.layers.recipe import recipe_of, runtime_of
from paring.pipeline.stored import compressed_model, model_config, read_stored
from paring.runs.folder import TOKENIZER_FILES, RunFolder
from paring.runs.ownership import require_own
from paring.runs.records import Record, key_of
from paring.runs.terminal import say, warn
from paring.targets import call_target
from paring.trees import map_tensors


def _model_and_settings(stored: Checkpoint, overrides: Sequence[str]) -> tuple[nn.Module, schema.Config]:
    if "run" in stored["paring"]:
        request, record = Request("train", list(overrides)), Record.from_stored(stored["paring"]["run"])
        record.config = model_config(record.config)
        with hydra_for(request) as hydra:
            config = with_overrides(hydra, request, record)
        return compressed_model(config, stored), config
    if "model._target_" not in map(key_of, overrides):
        raise ParingError("this checkpoint is of your own model; name the callable that builds it: model._target_=...")
    config = config_for(Request("train", ["model=custom", *overrides]))
    arguments = {key: value for key, value in config["model"].items() if key not in ("kind", "_target_")}
    model = call_target(config["model"]["_target_"], "model._target_", arguments, {})
    restore(model, stored)
    return model, config


def _copy_tokenizer(source: Path, described: Mapping[str, Any], out: Path) -> None:
    try:
        Encoder.beside((source if source.is_dir() else source.parent.parent) / "model.onnx", described).save(out)
    except ParingError:
        warn("the run's folder does not hold its tokenizer, so none is saved beside the file")


def export_command(path: Path, overrides: Sequence[str], out: Path | None, input_shape: str | None) -> None:
    stored = read_stored(path)
    source: dict[str, Any] = dict(stored["paring"].get("input", {}))
    if source.get("task", {}).get("kind") == "causal_lm":
        raise ParingError("a language model has no ONNX file; its run leaves model/, which transformers loads")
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
    require_own(
        [out / name for name in ("model.onnx", "model.packed.onnx", "model.safetensors")], "choose another --out"
    )
    if "tokenizer" in source.get("preprocessing", {}) and not (out / "model.onnx").exists():
        for found in out.glob(TOKENIZER_FILES):
            raise ParingError(
                f"{found} exists and is not Paring's, so it will not be overwritten; choose another --out"
            )
    if stored["paring"].get("trained") is False:
        warn(f"this checkpoint is from step {stored['global_step']}, before the end of its training")
    source.pop("fingerprint", None)
    generator = torch.Generator().manual_seed(0)
    example = map_tensors(
        lambda _, x: torch.randn(x.shape, generator=generator) if x.is_floating_point() else x,
        torch.empty(8, *shape) if outline is None else outline,
    )
    try:
        expected = probe(model, example)
    except (RuntimeError, AssertionError) as error:
        raise ParingError(f"the model cannot take inputs of shape {shape}: {error}") from error
    export_safetensors(model, out / "model.safetensors")
    options: dict[str, Any] = {key: config["export"][key] for key in ("weight_storage", "dynamic_axes")}
    if "tokenizer" in (described := source.get("preprocessing", {})):
        options["dynamic_axes"] = options["dynamic_axes"] or {name: {1: "length"} for name in outline}
        _copy_tokenizer(path, described, out)
    runtime = runtime_of(model) if "quant" in recipe_of(model) else config["target"]
    export_onnx(model, example, path := out / "model.onnx", metadata=source, runtime=runtime, **options)
    packed_path(path).unlink(missing_ok=True)
    written = [path, *filter(None, [export_packed(path, example)]), out / "model.safetensors"]
    actual = flat_output(TARGETS[runtime].open(path).predict(example))
    distance = float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
    say(f"Wrote {', '.join(map(str, written))}")
    (say if distance < 0.1 else warn)(
        f"On random inputs, {TARGETS[runtime].runs_in}'s output is {distance:.2%} from PyTorch's."
    )
