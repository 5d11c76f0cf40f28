"""Telling whether the data name a pretrained classifier's own classes, so that it keeps its head."""

from collections.abc import Sequence
from pathlib import Path

from paring.config.schema import Config
from paring.data.images.folders import plain_name
from paring.errors import ParingError, name_some
from paring.models.builders import Namings, own_namings
from paring.models.weights import read_weights


def _namings(config: Config) -> Namings:
    """Return `own_namings` of the model, or none if it starts without its pretrained head."""
    if config.model.head == "new":
        return []
    namings = own_namings(config.model)
    if not namings or config.weights is None:
        return namings if config.model.pretrained else []
    state, _ = read_weights(Path(config.weights))
    has_head = any(tensor.dim() > 1 and len(tensor) == len(namings[0]) for tensor in state.values())
    return namings if has_head else []


def own_labels(config: Config) -> list[str]:
    """Return the names of the outputs of the head that the model comes with, if it has one."""
    namings = _namings(config)
    return namings[-1] if namings else []


def own_classes(config: Config, folders: Sequence[str]) -> list[str] | None:
    """Return all the model's classes, spelled as in `folders`, if each folder names one. With no folder, in words."""
    spelled = {plain_name(name): name for name in folders}
    namings = _namings(config)
    if len(spelled) != len(folders):
        return None
    for naming in reversed(namings):
        if spelled.keys() <= set(map(plain_name, naming)):
            return [spelled.get(plain_name(name), name) for name in naming]
    return None


def keeps_head(config: Config, classes: Sequence[str]) -> bool:
    """Return whether `classes` stand for the outputs of the head that the model comes with."""
    namings = [[*map(plain_name, naming)] for naming in _namings(config)]
    given = [*map(plain_name, classes)]
    listed = config.data.classes is not None
    if listed and given not in namings and sorted(given) in map(sorted, namings):
        raise ParingError(
            "data.classes has the model's own classes in another order than its outputs; leave it out, or set "
            "model.head=new to train a head for this order"
        )
    for own in map(set, namings):
        if listed and own < set(given):
            extra = [name for name in classes if plain_name(name) not in own]
            raise ParingError(
                f"data.classes has the model's own classes and also {name_some(extra, 3)}; remove what is no class, "
                "such as a heading, or set model.head=new to train a head for all of them"
            )
    has_as_many = bool(namings) and len(given) == len(namings[0])
    keeps = given in namings or (has_as_many and (listed or len(given) == 1))
    if config.model.head == "keep" and config.model.kind != "custom" and not keeps:
        raise ParingError(
            f"model.head=keep needs a pretrained head and its own classes, but the data have {name_some(classes, 3)}. "
            "Name the folders as the model does, or give a name for each of its outputs in data.classes."
        )
    return keeps
