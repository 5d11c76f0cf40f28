"""Getting a model back from any Paring checkpoint."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import nn

from paring.config.schema import Config
from paring.config.validation import checkpoint_in, validate
from paring.errors import ParingError, ParingWarning
from paring.layers.adoption import uncompiled
from paring.layers.checkpoints import Checkpoint, load_strictly, read_checkpoint, restore
from paring.records.summaries import MODEL_FOLDER
from paring.run.assembly import new_model, with_cuts
from paring.run.storage.code_identity import code_keys
from paring.seeding import kept_generators


def _fresh(config: Config, checkpoint: Checkpoint) -> nn.Module:
    source = checkpoint["paring"]["input"]
    return new_model(config, len(source["classes"]), tuple(source["shape"]), example=source.get("example"))


def model_config(stored: Mapping[str, Any]) -> Config:
    """A config that builds a stored run's model. The rest is left out, since it may name code to import."""
    plain = {"data": {"kind": "fashion_mini"}, "optim": {"kind": "adamw"}, "logger": {"kind": "none"}}
    return validate(
        {**plain, **{key: stored[key] for key in ("model", "seed", "export", "target", "blocks") if key in stored}}
    )


def compressed_model(config: Config, checkpoint: Checkpoint, *, live: bool = False) -> nn.Module:
    model = _fresh(config, checkpoint)
    restore(model, checkpoint, live=live)
    return model


def stored_model(config: Config, checkpoint: Checkpoint, name: Literal["dense", "teacher"]) -> nn.Module:
    """The `dense` baseline or the `teacher`, which a run's checkpoint carries so that it needs no other file."""
    entry = checkpoint["paring"][name]
    if code_keys({"model": entry.get("config", {}).get("model")}):
        raise ParingError(f"the checkpoint names code to import for its {name} model, which Paring never writes")
    model = with_cuts(
        _fresh(model_config(entry["config"]) if "config" in entry else config, checkpoint), entry["channels"]
    )
    load_strictly(model, entry["state"])
    return model.eval()


def read_stored(path: Path) -> Checkpoint:
    if not checkpoint_in(path).exists() and (path / MODEL_FOLDER).is_dir():
        raise ParingError(f"a run in one shot keeps no checkpoint; transformers loads its {path / MODEL_FOLDER}")
    return read_checkpoint(checkpoint_in(path))


def load(checkpoint: str | Path, model: nn.Module | None = None) -> nn.Module:
    """The compressed model in a checkpoint or a run's folder, as it evaluates, in evaluation mode.

    A checkpoint never chooses code to run, so a model of your own must be passed in, freshly built; it is
    compressed in place. For a LightningModule, pass the attribute that was compressed.
    """
    stored = read_stored(Path(checkpoint))
    section = stored["paring"]
    if section["recipe"].get("quant", {}).get("weight_type") == "fixed" and section.get("trained") is False:
        warnings.warn("this checkpoint is from before quant=ptq acted, so it is float", ParingWarning, stacklevel=2)
    if model is None:
        run = stored["paring"].get("run")
        if run is None or run["config"]["model"]["kind"] == "custom" or code_keys({"model": run["config"]["model"]}):
            raise ParingError(f"{checkpoint} is of your own model: build it, and call paring.load(path, model)")
        with kept_generators():
            return compressed_model(model_config(run["config"]), stored).eval()
    restore(uncompiled(model), stored)
    return model.eval()
