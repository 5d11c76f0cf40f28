"""Getting a model back from any Paring checkpoint.

`build` is a function that makes the model with its original sizes. The checkpoint's recipe, which is the record of how
the model was compressed, then says what to change. A cut is an entry in it that lists removed channels. The weights
that "ship" are those that the run exported, which may differ from those that it was training.
The plain state is the state dict as the uncompressed model would hold it, with masks and rounding applied.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from paring.config.code_keys import code_keys
from paring.config.schema import Config
from paring.config.validation import checkpoint_in, validate
from paring.errors import ParingError, name_some, warn
from paring.graph.channels.edits import remove_channels
from paring.layers.adoption import uncompiled
from paring.layers.checkpoints import Checkpoint, PackedModel, ParingSection, load_strictly, read_checkpoint, restore
from paring.layers.masks import keep_zeros
from paring.layers.plain import plain_state
from paring.layers.recipe import only_rounded, recipe_of
from paring.models.weights import load_weights, read_weights
from paring.plugins.registry import target_in
from paring.run.storage.folder import RunFolder
from paring.run.workload import configured_model
from paring.system.files import PlainData
from paring.system.seeding import kept_generators
from paring.tasks.task import Builder

UNUSED_SECTIONS = {"optim": {"kind": "adamw"}, "logger": {"kind": "none"}}
"""Placeholders for two sections that every config must have, for a config that only builds a model or loads data."""


def with_cuts(model: nn.Module, cuts: list[Any]) -> nn.Module:
    """Remove from `model` the channels that an earlier run removed, add those cuts to its recipe, and return it."""
    for entry in cuts:
        try:
            remove_channels(model, entry)
        except AttributeError as error:
            raise ParingError(f"the weights are of another architecture: {error}") from error
        recipe_of(model).setdefault("channels", []).append(entry)
    return model


def model_from_file(build: Builder, path: Path) -> nn.Module:
    """Return an uncompressed model with the weights in `path`.

    If `path` is a Paring checkpoint, those are the weights that it ships, and the model gets its cuts.
    """
    state, metadata = read_weights(path)  # `metadata` is empty unless Paring wrote the file
    if "recipe" in metadata:  # this is a checkpoint, so work out the metadata that a file of plain weights would have
        compressed = compressed_model(build, read_checkpoint(path))
        state = plain_state(compressed)
        metadata = dict(metadata["recipe"])
        if "quant" in metadata and not metadata.get("masks"):
            metadata["zeros"] = "rounded"
        metadata["rounded"] = only_rounded(recipe_of(compressed))
    model = with_cuts(build(pretrained=False).float(), metadata.get("channels", []))
    # Zeros that come from rounding must not be mistaken for pruned weights. `zeros` says that all of the model's zeros
    # are of that kind, and `rounded` lists the layers whose zeros are.
    if metadata.get("zeros") == "rounded":
        keep_zeros(model, keep=False)
    elif metadata.get("rounded"):
        recipe_of(model)["rounded"] = list(metadata["rounded"])
    if unused := load_weights(model, state, path):
        warn(f"{path} also holds tensors outside the model, which were not used: {name_some(unused)}", stacklevel=2)
    return model


def is_users_own(settings: PlainData) -> bool:
    """Return whether the model with these `settings`, a config's `model` section, needs the user's code to be built."""
    return settings["kind"] in ("custom", "given") or bool(code_keys({"model": settings}))


def model_config(stored: Mapping[str, Any]) -> Config:
    """Return a config that builds a stored run's model. The rest is left out, since it may name code to import."""
    placeholders = {"data": {"kind": "fashion_mini"}, **UNUSED_SECTIONS}  # the data is never loaded
    return validate(placeholders | {key: stored[key] for key in ("model", "seed", "export", "blocks") if key in stored})


def compressed_model(build: Builder, checkpoint: Checkpoint, *, live: bool = False) -> nn.Module:
    """Build the compressed model in a checkpoint.

    It gets the weights that ship, or with `live` the weights from which training would go on.
    """
    model = build(pretrained=False).float()
    restore(model, checkpoint, live=live)
    return model


def stored_dense_model(build: Builder, entry: PackedModel) -> nn.Module:
    """Build the uncompressed model that `entry` stores, a checkpoint's baseline or teacher, in evaluation mode."""
    model = with_cuts(build(pretrained=False).float(), entry["channels"])
    load_strictly(model, entry["state"])
    return model.eval()


def stored_teacher(build: Builder, section: ParingSection) -> nn.Module:
    """Return the run's teacher, which may be of another built-in architecture, or else its uncompressed baseline.

    `section` is Paring's own part of the checkpoint.
    """
    entry = section.get("teacher") or section["dense"]
    if "config" in entry:  # the teacher has an architecture of its own
        if code_keys({"model": entry["config"].get("model")}):
            raise ParingError("the checkpoint names code to import for its teacher model, which Paring never writes")
        build = configured_model(model_config(entry["config"]), section["input"])
    return stored_dense_model(build, entry)


def read_stored(path: Path) -> Checkpoint:
    """Read a checkpoint, given by its path or by its run's folder.

    A language model that was compressed in one shot has no checkpoint, and the error says which file to load instead.
    """
    checkpoint = checkpoint_in(path)
    if not checkpoint.exists():
        target = target_in(RunFolder(path).read_summary())
        if not target.holds_graph:  # the runtime that the run exported for is one for language models
            raise ParingError(
                f"a run in one shot keeps no checkpoint; {target.title} loads its {path / target.file_name}"
            )
    return read_checkpoint(checkpoint)


def load(checkpoint: str | Path, model: nn.Module | None = None) -> nn.Module:
    """Load the compressed model from a checkpoint or a run's folder, and return it in evaluation mode.

    It has the weights that were evaluated, such as a moving average. A checkpoint never chooses code to run, so a model
    of your own must be passed in, freshly built; it is compressed in place. For a LightningModule, pass the attribute
    that was compressed.
    """
    stored = read_stored(Path(checkpoint))
    section = stored["paring"]
    # The grids of the type "fixed" are set by calibration, which has not happened yet in such a checkpoint.
    if section["recipe"].get("quant", {}).get("weight_type") == "fixed" and section.get("trained") is False:
        warn("this checkpoint is from before quant=ptq acted, so it is float", stacklevel=2)
    if model is None:
        run = section.get("run")
        if run is None or is_users_own(run["config"]["model"]):
            raise ParingError(f"{checkpoint} is of your own model: build it, and call paring.load(path, model)")
        with kept_generators():  # building draws random weights, which must not advance the user's generators
            return compressed_model(configured_model(model_config(run["config"]), section["input"]), stored).eval()
    restore(uncompiled(model), stored)
    return model.eval()
