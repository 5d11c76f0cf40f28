"""Getting a model back from any Paring checkpoint, and exporting it."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.app.assembling import new_model, with_cuts
from paring.app.composing import Request, config_for, hydra_for
from paring.app.ownership import require_own
from paring.app.records import Record, key_of
from paring.app.resuming import with_overrides
from paring.app.run_folder import RunFolder
from paring.app.terminal import say, warn
from paring.app.validation import Config, validate
from paring.errors import ParingError, ParingWarning
from paring.export.onnx_file import export_onnx
from paring.export.runtime import Session
from paring.export.safetensors_file import export_safetensors
from paring.layers.adoption import uncompiled
from paring.layers.checkpoints import Checkpoint, load_strictly, read_checkpoint, restore
from paring.layers.running import probe
from paring.models.building import call_target
from paring.seeding import kept_generators


def _fresh(config: Config, checkpoint: Checkpoint) -> nn.Module:
    source = checkpoint["paring"]["input"]
    return new_model(config, len(source["classes"]), tuple(source["shape"]))


def compressed_model(config: Config, checkpoint: Checkpoint, *, live: bool = False) -> nn.Module:
    model = _fresh(config, checkpoint)
    restore(model, checkpoint, live=live)
    return model


def stored_model(config: Config, checkpoint: Checkpoint, name: str) -> nn.Module:
    """The `dense` baseline or the `teacher`, which a run's checkpoint carries so that it needs no other file."""
    entry = checkpoint["paring"][name]
    model = with_cuts(_fresh(entry.get("config", config), checkpoint), entry["channels"])
    load_strictly(model, entry["state"])
    return model.eval()


def _read(path: Path) -> Checkpoint:
    return read_checkpoint(RunFolder(path).checkpoint if path.is_dir() else path)


def load(checkpoint: str | Path, model: nn.Module | None = None) -> nn.Module:
    """The compressed model in a checkpoint or a run's folder, as it evaluates, in evaluation mode.

    A checkpoint never chooses code to run, so a model of your own must be passed in, freshly built; it is
    compressed in place. For a LightningModule, pass the attribute that was compressed.
    """
    stored = _read(Path(checkpoint))
    section = stored["paring"]
    if section["recipe"].get("quant", {}).get("weight_type") == "fixed" and section.get("trained") is False:
        warnings.warn("this checkpoint is from before quant=ptq acted, so it is float", ParingWarning, stacklevel=2)
    if model is None:
        run = stored["paring"].get("run")
        if run is None or run["config"]["model"]["kind"] == "custom":
            raise ParingError(f"{checkpoint} is of your own model: build it, and call paring.load(path, model)")
        with kept_generators():
            return compressed_model(validate(run["config"]), stored).eval()
    restore(uncompiled(model), stored)
    return model.eval()


def _model_and_settings(stored: Checkpoint, overrides: Sequence[str]) -> tuple[nn.Module, dict[str, Any]]:
    if "run" in stored["paring"]:
        request, record = Request("train", list(overrides)), Record.from_stored(stored["paring"]["run"])
        # An export reads no images, so the run's own may be gone.
        record.config["data"], record.choices["data"] = {"kind": "fashion_mini"}, "fashion_mini"
        with hydra_for(request) as hydra:
            config = with_overrides(hydra, request, record)
        return compressed_model(config, stored), config["export"]
    if "model._target_" not in map(key_of, overrides):
        raise ParingError("this checkpoint is of your own model; name the callable that builds it: model._target_=...")
    config = config_for(Request("train", ["model=custom", *overrides]))
    arguments = {key: value for key, value in config["model"].items() if key not in ("kind", "_target_")}
    model = call_target(config["model"]["_target_"], "model._target_", arguments, {})
    restore(model, stored)
    return model, config["export"]


def export_command(path: Path, overrides: Sequence[str], out: Path | None, input_shape: str | None) -> None:
    stored = _read(path)
    source = dict(stored["paring"].get("input", {}))
    shape = source.pop("shape", None)
    if input_shape is not None or shape is None:
        if not all(size.strip().isdigit() for size in (input_shape or "").split(",")):
            raise ParingError("give the shape of one input sample, as in --input-shape 3,32,32")
        shape = [int(size) for size in (input_shape or "").split(",")]
    model, settings = _model_and_settings(stored, overrides)
    if out is None:
        out = (
            path if path.is_dir() else path.parent.parent if path.parent.name == "checkpoints" else path.parent
        ) / "export"
    elif RunFolder(out).summary.exists():
        raise ParingError(f"{out} holds a finished run, whose files will not be overwritten; choose another --out")
    require_own([out / "model.onnx", out / "model.safetensors"], "choose another --out")
    if stored["paring"].get("trained") is False:
        warn(f"this checkpoint is from step {stored['global_step']}, before the end of its training")
    source.pop("fingerprint", None)
    example = torch.randn(8, *shape, generator=torch.Generator().manual_seed(0))
    try:
        expected = probe(model, example)
    except (RuntimeError, AssertionError) as error:
        raise ParingError(f"the model cannot take inputs of shape {shape}: {error}") from error
    export_safetensors(model, out / "model.safetensors")
    export_onnx(model, example, out / "model.onnx", metadata=source, weight_storage=settings["weight_storage"])
    actual = Session(out / "model.onnx")(example).flatten()
    distance = float((actual - expected[: len(actual)]).norm() / expected.norm().clamp_min(1e-30))
    say(f"Wrote {out / 'model.onnx'} and {out / 'model.safetensors'}")
    (say if distance < 0.1 else warn)(f"On random inputs, ONNX Runtime's output is {distance:.2%} from PyTorch's.")
