"""Loading weight files in the forms that people save: completely or not at all, and without running their code."""

import argparse
import json
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from paring.errors import ParingError, name_some
from paring.graph.states import assign_state
from paring.graph.trees import NamedTensors
from paring.system.files import PlainData

# The keys under which training scripts save a state dict.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
# Training scripts often save their settings beside the weights, as objects of these kinds.
_SETTINGS_TYPES = ("omegaconf.", "pathlib.", "numpy.", "argparse.", "typing.", "datetime.", "collections.defaultdict",
                   "builtins.dict", "builtins.list", "builtins.int", "builtins.long", "builtins.float",
                   "builtins.str")  # fmt: skip


class _Ignored(dict[Any, Any]):
    """Stands in for a class or function that a file names, so that nothing of it is imported or called."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in_for(name: str) -> Any:
    """Return a harmless replacement for the class or function that a file calls `name`."""
    if name == "collections.defaultdict":
        return lambda *_: {}  # the safe loader fills only true dicts with items
    return type("Ignored", (_Ignored,), {})  # each name gets a subclass of its own


def _unpickle(path: Path) -> Any:
    """Load a file that `torch.save` wrote.

    Objects of the `_SETTINGS_TYPES` are replaced by empty stand-ins. A file that holds any other objects is refused.
    """
    try:
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, OSError):
        unsafe_names = []  # a file in torch's format from before 1.6 cannot be inspected
    # `safe_globals` takes a pair (object, name) to mean that the object is used wherever the file has that name.
    stand_ins: list[Any] = [(_stand_in_for(name), name) for name in unsafe_names if name.startswith(_SETTINGS_TYPES)]
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        unknown = [name for name in unsafe_names if not name.startswith(_SETTINGS_TYPES)]
        if unsafe_names or "GLOBAL" in str(error):  # GLOBAL is pickle's word for a class or function that a file names
            raise ParingError(
                f"{path} holds pickled objects ({name_some(unknown, 3) or 'not tensors'}), and loading those "
                "could run code. Save the weights alone: torch.save(model.state_dict(), path)."
            ) from error
        raise ParingError(f"{path} is not a PyTorch or safetensors file, or is damaged") from error
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError) as error:
        raise ParingError(f"{path} is truncated, or is not a state dict that PyTorch saved") from error


def _wrapper_key(content: dict[Any, Any]) -> str | None:
    """Return the first of the `_WRAPPERS` under which `content` holds a dict, or None."""
    return next((key for key in _WRAPPERS if isinstance(content.get(key), dict)), None)


def read_weights(path: Path) -> tuple[NamedTensors, PlainData]:
    """Return the tensors in a file, and the metadata that Paring stored there, which is empty if others wrote it."""
    if not path.is_file():
        raise ParingError(f"there is no weights file at {path}")
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"  # its JSON header follows 8 bytes that give the length
    if is_safetensors:
        try:
            with safetensors.safe_open(path, "pt") as stored:
                metadata = json.loads((stored.metadata() or {}).get("paring", "{}"))
                return {name: stored.get_tensor(name) for name in list(stored.keys())}, metadata
        except safetensors.SafetensorError as error:
            raise ParingError(f"{path} is a truncated or damaged safetensors file") from error
    content = _unpickle(path)
    if not isinstance(content, dict):
        raise ParingError(f"{path} holds no state dict; found {type(content).__name__}")
    metadata = content.get("paring", {})
    # Unwrap the state dict, which may lie several levels deep, as in {"model": {"state_dict": ...}}.
    while key := _wrapper_key(content):
        content = content.pop(key)  # removing the key ends the loop even if a dict contains itself
    state = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not state:
        raise ParingError(
            f"{path} holds no state dict, bare or under {name_some(_WRAPPERS, 3)}; found the keys {name_some(content)}"
        )
    return state, metadata


def _shared_prefix(model_keys: Collection[str], stored: Collection[str], source: object) -> str:
    """Return the prefix, such as `module.`, under which the file's `stored` keys match the most of `model_keys`.

    `source` is what an error calls the file.
    """
    # The key "module.fc.weight" gives the prefixes "module." and "module.fc.".
    prefixes = {""} | {name[: i + 1] for name in stored for i, letter in enumerate(name) if letter == "."}
    matches = {prefix: sum((prefix + name) in stored for name in model_keys) for prefix in sorted(prefixes)}
    most_matches = max(matches.values())
    best = [prefix for prefix, count in matches.items() if count == most_matches]
    if most_matches > 0 and "model." in best:  # this is the prefix in Paring's own checkpoints, so it wins a tie
        return "model."
    if len(best) > 1 and "" not in best:
        raise ParingError(f"{source} holds several models that fit, under {name_some(best)}; save the one you mean")
    return best[0]


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object) -> list[str]:
    """Load the tensors of `state` that lie under the prefix which fits the model best, and return the other keys.

    `source` is what an error calls the file that `state` came from.
    """
    model_state = model.state_dict(keep_vars=True)  # the tensors themselves, so that `id` shows which are shared
    # `torch.compile` puts "_orig_mod." into the keys of the module that it wraps.
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}
    prefix = _shared_prefix(model_state, state, source)
    to_load = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

    # Two kinds of missing key are filled in. Safetensors keeps a shared tensor under only one of its names, so its
    # other names get the same values. Old files have no batch counters, so those keep the model's values.
    stored_by_id = {id(model_state[name]): tensor for name, tensor in to_load.items() if name in model_state}
    for name, tensor in model_state.items():
        if name not in to_load and (id(tensor) in stored_by_id or name.endswith("num_batches_tracked")):
            to_load[name] = stored_by_id.get(id(tensor), tensor)
    problems = {
        "missing": [name for name in model_state if name not in to_load],
        "unexpected": [name for name in to_load if name not in model_state],
        "of another shape": [
            f"{name} is {tuple(to_load[name].shape)} in the file and {tuple(tensor.shape)} in the model"
            for name, tensor in model_state.items()
            if name in to_load and to_load[name].shape != tensor.shape
        ],
        "NaN or infinite": [
            name for name, _ in model.named_parameters() if name in to_load and not to_load[name].isfinite().all()
        ],
    }
    details = "".join(f"\n  {kind}: {name_some(names)}" for kind, names in problems.items() if names)
    if details:
        raise ParingError(f"{source} does not fit the model, so nothing was loaded.{details}")
    assign_state(model, to_load)
    return [name for name in state if not name.startswith(prefix)]
