"""Loading weight files as they really come, completely or not at all, and without running their code."""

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

_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
# Training scripts often save their settings beside the weights, as objects of these kinds.
_SETTINGS = ("omegaconf.", "pathlib.", "numpy.", "argparse.", "typing.", "datetime.", "collections.defaultdict",
             *(f"builtins.{name}" for name in ("dict", "list", "int", "long", "float", "str")))  # fmt: skip


class _Ignored(dict[Any, Any]):
    """Stands in for a class or function that a file names, so that nothing of it is imported or called."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        pass


def _unpickle(path: Path) -> Any:
    """Load a file of `torch.save`, with stand-ins for the settings in it. Refuse one that holds other objects."""
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except (ValueError, RuntimeError, OSError):
        foreign = []  # torch's format from before 1.6
    stand_ins: list[Any] = [
        ((lambda *_: {}) if name == "collections.defaultdict" else type("Ignored", (_Ignored,), {}), name)
        for name in foreign
        if name.startswith(_SETTINGS)
    ]
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        unknown = [name for name in foreign if not name.startswith(_SETTINGS)]
        if foreign or "GLOBAL" in str(error):
            raise ParingError(
                f"{path} holds pickled objects ({name_some(unknown, 3) or 'not tensors'}), and loading those "
                "could run code. Save the weights alone: torch.save(model.state_dict(), path)."
            ) from error
        raise ParingError(f"{path} is not a PyTorch or safetensors file, or is damaged") from error
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError) as error:
        raise ParingError(f"{path} is truncated, or is not a state dict that PyTorch saved") from error


def read_weights(path: Path) -> tuple[NamedTensors, PlainData]:
    """Return the tensors in a file, and the note that Paring left if it wrote the file."""
    if not path.is_file():
        raise ParingError(f"there is no weights file at {path}")
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"  # its JSON header follows 8 bytes that give the length
    if is_safetensors:
        try:
            with safetensors.safe_open(path, "pt") as stored:
                note = json.loads((stored.metadata() or {}).get("paring", "{}"))
                return {name: stored.get_tensor(name) for name in list(stored.keys())}, note
        except safetensors.SafetensorError as error:
            raise ParingError(f"{path} is a truncated or damaged safetensors file") from error
    content = _unpickle(path)
    note = content.get("paring", {}) if isinstance(content, dict) else {}
    while isinstance(content, Mapping):
        inner = [content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
        if not inner:
            break
        content = inner[0]
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        found = f"the keys {name_some(content)}" if isinstance(content, Mapping) else type(content).__name__
        raise ParingError(f"{path} holds no state dict, bare or under {name_some(_WRAPPERS, 3)}; found {found}")
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}, note


def _shared_prefix(own: Collection[str], stored: Collection[str], source: object) -> str:
    """Return the prefix under which the `stored` keys have the most of the model's `own`."""
    prefixes = {""} | {name[: i + 1] for name in stored for i, letter in enumerate(name) if letter == "."}
    matches = {prefix: sum(prefix + name in stored for name in own) for prefix in sorted(prefixes)}
    most = max(matches.values())
    best = [prefix for prefix, count in matches.items() if count == most]
    if most and "model." in best:
        return "model."
    if len(best) > 1 and "" not in best:
        raise ParingError(f"{source} holds several models that fit, under {name_some(best)}; save the one you mean")
    return best[0]


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: object) -> list[str]:
    """Load `state`, whatever prefix its keys share. Return the keys outside that prefix, which are unused."""
    own = model.state_dict(keep_vars=True)
    state = {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}  # which torch.compile adds
    prefix = _shared_prefix(own, state, source)
    found = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

    # Safetensors keeps a shared tensor under one of its names, and old files have no batch counters.
    by_tensor = {id(own[name]): tensor for name, tensor in found.items() if name in own}
    for name, tensor in own.items():
        if name not in found and (id(tensor) in by_tensor or name.endswith("num_batches_tracked")):
            found[name] = by_tensor.get(id(tensor), tensor)
    problems = {
        "missing": [name for name in own if name not in found],
        "unexpected": [name for name in found if name not in own],
        "of another shape": [
            f"{name} is {tuple(found[name].shape)} in the file and {tuple(tensor.shape)} in the model"
            for name, tensor in own.items()
            if name in found and found[name].shape != tensor.shape
        ],
        "NaN or infinite": [n for n, _ in model.named_parameters() if n in found and not found[n].isfinite().all()],
    }
    if any(problems.values()):
        details = "".join(f"\n  {kind}: {name_some(names)}" for kind, names in problems.items() if names)
        raise ParingError(f"{source} does not fit the model, so nothing was loaded.{details}")
    assign_state(model, found)
    return [name for name in state if not name.startswith(prefix)]
