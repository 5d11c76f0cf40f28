"""Telling whether the data name a pretrained classifier's own classes, so that it keeps its head.

The head is the model's last layer, with one output for each class. `plain_name` removes the differences of case,
underscores and the encoding of accents, so that two spellings of a class compare equal.
"""

from collections.abc import Sequence
from pathlib import Path

from paring.config.schema import Config
from paring.data.images.folders import plain_name
from paring.errors import ParingError, name_some
from paring.models.builders import Namings, own_namings
from paring.models.weights import read_weights


def _namings(config: Config) -> Namings:
    """Return the names of the outputs of the model's pretrained head, as one list for each usual way to name them.

    For ImageNet, that is a list of WordNet ids and a list of words. The result is empty if the run does not start from
    that head.
    """
    if config.model.head == "new":
        return []
    namings = own_namings(config.model)
    if not namings:
        return []
    if config.weights is None:
        return namings if config.model.pretrained else []
    state, _ = read_weights(Path(config.weights))
    # The user's weight file has the head if some matrix in it has one row for each class.
    has_head = any(tensor.dim() > 1 and len(tensor) == len(namings[0]) for tensor in state.values())
    return namings if has_head else []


def own_labels(config: Config) -> list[str]:
    """Return the names of the outputs of the head that the model comes with, or an empty list if it has none."""
    namings = _namings(config)
    return namings[-1] if namings else []  # where there are ids and words, the words come last


def own_classes(config: Config, folders: Sequence[str]) -> list[str] | None:
    """Return all the classes of the model's pretrained head if each of the `folders` names one of them, or else None.

    A class that has a folder is spelled as that folder is. If there are no folders, the classes are named in words
    rather than by their ids.
    """
    spellings = {plain_name(name): name for name in folders}
    namings = _namings(config)
    if len(spellings) != len(folders):  # two folders name the same class
        return None
    for naming in reversed(namings):  # words before ids
        if spellings.keys() <= set(map(plain_name, naming)):
            return [spellings.get(plain_name(name), name) for name in naming]
    return None


def keeps_head(config: Config, classes: Sequence[str]) -> bool:
    """Return whether the data's `classes` stand for the outputs of the head that the model comes with.

    A list in `data.classes` that looks like a mistake is refused, and so is a `model.head=keep` that cannot be met.
    """
    namings = [list(map(plain_name, naming)) for naming in _namings(config)]
    data_classes = list(map(plain_name, classes))
    are_listed = config.data.classes is not None  # whether the user has named the classes
    are_reordered = data_classes not in namings and sorted(data_classes) in map(sorted, namings)
    if are_listed and are_reordered:
        raise ParingError(
            "data.classes has the model's own classes in another order than its outputs; leave it out, or set "
            "model.head=new to train a head for this order"
        )
    for model_classes in map(set, namings):
        if are_listed and model_classes < set(data_classes):  # the list has all the model's classes, and more
            extra = [name for name in classes if plain_name(name) not in model_classes]
            raise ParingError(
                f"data.classes has the model's own classes and also {name_some(extra, 3)}; remove what is no class, "
                "such as a heading, or set model.head=new to train a head for all of them"
            )
    has_one_per_output = len(data_classes) in map(len, namings)
    # With other names, the head is still kept if the user has listed one for each output, or if there is one output.
    can_keep = data_classes in namings or (has_one_per_output and (are_listed or len(data_classes) == 1))
    if config.model.head == "keep" and config.model.kind != "custom" and not can_keep:
        raise ParingError(
            f"model.head=keep needs a pretrained head and its own classes, but the data have {name_some(classes, 3)}. "
            "Name the folders as the model does, or give a name for each of its outputs in data.classes."
        )
    return can_keep
