"""Writing and reading checkpoints of a compressed model.

Compression changes a model's structure: it removes channels, and adds masks and quantizers. So a checkpoint has a
"recipe" that records those changes, beside the state dict. Loading applies the recipe to a freshly built model, and
then loads the tensors, whose names and shapes must all fit.
"""

import copy
import hashlib
import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.channels.edits import Cuts, remove_channels
from paring.graph.states import assign_state
from paring.graph.trees import NamedTensors, map_tensors
from paring.layers.adoption import install_layers, uncompiled
from paring.layers.folds import install_folds
from paring.layers.grids import install_quantizers
from paring.layers.masks import install_masks
from paring.layers.recipe import Recipe, recipe_of
from paring.layers.sync import require_same_layout
from paring.system.files import replacing, require_format

FORMAT = 1  # the version of the checkpoint's layout
_ZIP_SIGNATURE = b"PK\x03\x04"  # `torch.save` writes a zip archive
_STRUCTURE = ("layers", "channels", "masks", "fold", "quant")  # the keys of a recipe that describe the structure


class PackedModel(TypedDict):
    """Holds a plain model inside a run's checkpoint, so that the checkpoint needs no other file."""

    state: NamedTensors
    channels: list[Cuts]  # the channels that were removed from it, in each round of removal
    config: NotRequired[Mapping[str, Any]]
    """The config that builds it, for a model that is not the run's own."""


class InputRecord(TypedDict, total=False):
    """Describes the model's input, so that it can be exported without its data."""

    shape: list[int]
    example: Any
    """An input with blank values, where the input is more than one float tensor."""
    classes: list[str]
    preprocessing: Mapping[str, Any]
    task: Mapping[str, Any]
    fingerprint: str  # a digest of the data, by which a resumed run recognises it


class ParingSection(TypedDict, total=False):
    """Holds what Paring adds to a checkpoint."""

    format: int
    recipe: Recipe
    prefix: str
    """The prefix of the model's keys in the state dict."""
    evaluated: NamedTensors
    """The tensors that replace the live ones in evaluation, such as an EMA's."""
    input: InputRecord
    run: Mapping[str, Any]
    """The stored `Record` of a command's run. Like the fields below it, only a run's checkpoint has it."""
    dense: PackedModel  # the model before compression
    teacher: PackedModel  # the teacher of a distillation, if that is another model
    trained: bool  # whether no training is left to do
    finished: bool  # whether the weights to export have been chosen and stored too
    seconds: float
    """The time that the methods' one-off work took."""


class Checkpoint(TypedDict, total=False):
    """Describes a checkpoint, which is readable with `weights_only=True`. Lightning adds fields of its own."""

    state_dict: NamedTensors
    paring: ParingSection
    global_step: int
    epoch: int
    callbacks: dict[str, Any]


def differing_keys(present: Recipe, stored: Recipe) -> list[str]:
    """Return the keys under which two recipes describe different structures."""
    return [key for key in _STRUCTURE if present.get(key) != stored.get(key)]


def require_same_structure(present: Recipe, stored: Recipe) -> None:
    if differing := differing_keys(present, stored):
        raise ParingError(
            f"the model is compressed otherwise than the checkpoint, in: {', '.join(differing)}. "
            "Use the same settings, or call paring.load on the freshly built model first."
        )


def apply_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Give a freshly built model the structure that `recipe` describes."""
    recipe = copy.deepcopy(recipe)
    present = recipe_of(model)
    if "layers" in present:  # the model has been compressed already, so it is only checked
        require_same_structure(present, recipe)
    else:
        # A recipe that names modules or channels which this model lacks fails with one of the errors caught below.
        try:
            for cuts in recipe.get("channels", []):
                remove_channels(model, cuts)
            if "layers" in recipe:
                install_layers(model, recipe["layers"])
            if "masks" in recipe:
                install_masks(model, recipe["masks"])
            if "fold" in recipe:
                install_folds(model, recipe["fold"])
            if "quant" in recipe:
                install_quantizers(model, recipe["quant"])
        except (AttributeError, AssertionError, StopIteration, IndexError) as error:
            raise ParingError(f"the checkpoint was made for another architecture: {error}") from error
    present.update(recipe)


def section_for(model: nn.Module, prefix: str = "") -> ParingSection:
    """Return Paring's section of a checkpoint whose state dict has the model under `prefix`."""
    return {"format": FORMAT, "recipe": copy.deepcopy(recipe_of(model)), "prefix": prefix}


def packed(model: nn.Module) -> PackedModel:
    """Return a copy of a plain model's state and its removed channels, to store inside a checkpoint."""
    state = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    return {"state": state, "channels": list(recipe_of(model).get("channels", []))}


def without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Return a finished run's checkpoint without its optimizer's state, and with equal tensors stored only once.

    A run that has not trained has the same weights as its dense model, and a teacher is often that model too.
    """
    first_of: dict[object, Tensor] = {}

    def shared(_: object, tensor: Tensor) -> Tensor:
        content = tensor.cpu().flatten().contiguous().view(torch.uint8).numpy()
        return first_of.setdefault((tensor.dtype, tensor.shape, hashlib.sha256(content.data).digest()), tensor)

    kept = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
    return cast(Checkpoint, map_tensors(shared, kept))  # `torch.save` writes a tensor once, however often it occurs


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as stream:  # atomic, so a failure leaves the old file whole
        torch.save(checkpoint, stream)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a Paring checkpoint, running no code from it."""
    if not path.is_file():
        raise ParingError(f"there is no checkpoint at {path}")
    content = path.read_bytes()
    not_ours = f"{path} is not a Paring checkpoint. To start from plain weights, use weights="
    if not _ZIP_SIGNATURE.startswith(content[:4]):  # a file that ends within the signature counts as truncated
        raise ParingError(not_ours)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip() is not None:  # torch.load does not verify checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, EOFError) as error:
        raise ParingError(f"{path} is truncated or damaged") from error
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ParingError(f"{path} is not a Paring checkpoint: it holds more than tensors and plain data") from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("paring"), dict):
        raise ParingError(not_ours)
    require_format(checkpoint["paring"].get("format"), FORMAT, path)
    return cast(Checkpoint, checkpoint)


def load_strictly(model: nn.Module, state: NamedTensors) -> None:
    """Load `state`, or change nothing if a name or a shape does not fit."""
    require_same_layout(state, model.state_dict(), "the checkpoint does not fit the model")
    assign_state(model, state)


def restore(model: nn.Module, checkpoint: Checkpoint, *, live: bool = False) -> None:
    """Compress a freshly built `model` as the checkpoint says, and load its tensors.

    By default these are the tensors that evaluation uses, such as an EMA's. With `live`, they are the ones that
    training goes on from.
    """
    section = checkpoint["paring"]
    apply_recipe(model, section["recipe"])
    prefix = section["prefix"]
    state = {k.removeprefix(prefix): v for k, v in checkpoint["state_dict"].items() if k.startswith(prefix)}
    if not live:
        # A shared tensor has several names in the state dict, but "evaluated" has it only under the first of them.
        first_names: dict[Tensor, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            first = first_names.setdefault(tensor, name)
            if first in section.get("evaluated", {}):
                state[name] = section["evaluated"][first]
    load_strictly(model, state)


def save(model: nn.Module, path: str | Path) -> None:
    """Write a model that was compressed by functions such as `quantize`, without a Trainer, for `paring.load`."""
    model = uncompiled(model)
    write_checkpoint({"state_dict": model.state_dict(), "paring": section_for(model)}, Path(path))
