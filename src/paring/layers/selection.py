"""Choosing the layers that a method acts on: by their types, and by globs that match their whole names."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from paring.errors import NothingToDoError, ParingError, name_some, require_choice
from paring.graph.weights import TABLES, TurnedLinear
from paring.layers.adoption import make_compressible
from paring.layers.compressed import COMPRESSED_TYPES, CompressedMatrix, NamedLayers
from paring.layers.coverage import EXCLUDED, UNSELECTED
from paring.layers.recipe import note_skipped, recipe_of, skipped_by

Value = TypeVar("Value")
LayerTypes = Sequence[str | type[nn.Module]]
_SELECTABLE_TYPES = (*COMPRESSED_TYPES, nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell)
_PADDLE_NAMES = {"Conv1D": nn.Conv1d, "Conv2D": nn.Conv2d}  # PaddlePaddle's spellings, which are accepted too
_TYPE_NAMES = {layer_type.__name__: layer_type for layer_type in _SELECTABLE_TYPES} | _PADDLE_NAMES


def matching(model: nn.Module, globs: Collection[str], option: str) -> set[str]:
    """Return the layers that any of `globs` names. `@first` and `@last` are the first and last layer to run.

    Embeddings are never the first or the last. The name of a recurrent module stands for all its matrices.
    `option` is the config key that an error names.
    """
    # The recipe is the model's record of its compression. The layers that it lists need not be compressible ones yet.
    layers = {name: model.get_submodule(name) for name in recipe_of(model)["layers"]}
    # A glob may also name a layer that no method can compress. Those are noted as skipped by "all".
    known = [*layers, *(note["name"] for note in skipped_by(model, "all"))]
    # For each matrix of a recurrent module, this has the name of that module.
    owners = {name: name.rpartition(".")[0] for name, layer in layers.items() if isinstance(layer, CompressedMatrix)}
    without_embeddings = [name for name in layers if not isinstance(layers[name], TABLES)]
    first_and_last = {"@first": without_embeddings[:1], "@last": without_embeddings[-1:]}
    if isinstance(globs, str):
        globs = [globs]
    matched: set[str] = set()
    for glob in globs:
        # Any other glob is tried on each layer's name, and for a recurrent matrix on its module's name too.
        hits = first_and_last.get(glob) or [
            name for name in known if fnmatchcase(name, str(glob)) or fnmatchcase(owners.get(name, name), str(glob))
        ]
        if not hits:
            raise ParingError(
                f"{option}: {glob!r} matches no layer. A pattern must match a whole name, as 'layer1.*' "
                f"does. The layers are: {name_some(layers, limit=12)}"
            )
        matched.update(hits)
    return matched


def per_layer(model: nn.Module, values: Mapping[str, Value], option: str) -> dict[str, Value]:
    """Turn {glob: value} into {layer's name: value}. An exact name wins, then the first glob that matches, then `*`."""
    names = recipe_of(model)["layers"]
    result: dict[str, Value] = {}
    # False sorts first, so the exact names come first and `*` last. A layer keeps the first value that it gets.
    for glob in sorted(values, key=lambda glob: (glob not in names, glob == "*")):
        for name in matching(model, [glob], option):
            result.setdefault(name, values[glob])
    return {name: result[name] for name in names if name in result}


def _classes_of(layer_types: LayerTypes) -> tuple[type[nn.Module], ...]:
    """Return the classes that these names or classes select. An unknown one is refused."""
    classes = []
    for layer_type in layer_types:
        if isinstance(layer_type, str):
            require_choice("layer type", layer_type, _TYPE_NAMES)
            layer_type = _TYPE_NAMES[layer_type]
        require_choice("layer type", layer_type, _SELECTABLE_TYPES)
        classes.append(layer_type)
    if "Conv1D" in layer_types:  # transformers uses this name for a linear layer with a transposed weight
        classes.append(TurnedLinear)
    if nn.Linear in classes:  # an attention's projections count as linear layers
        classes.append(nn.MultiheadAttention)
    return tuple(classes)


def select(model: nn.Module, method: str, exclude: Collection[str], layer_types: LayerTypes | None) -> NamedLayers:
    """Return the layers that `method`, such as "prune", should act on. The others are noted as skipped.

    `exclude` has globs of names. With `layer_types` None, every type is selected.
    """
    classes = _classes_of(layer_types or ())
    excluded = matching(model, exclude, f"{method}.exclude")
    chosen = {}
    for name, layer in make_compressible(model).items():
        if name in excluded:
            note_skipped(model, name, method, EXCLUDED)
        # `holder` is the layer itself, or the recurrent module that a matrix belongs to.
        elif layer_types is not None and not isinstance(layer.holder, classes):
            note_skipped(model, name, method, UNSELECTED)
        else:
            chosen[name] = layer
    # If the user has excluded a layer that cannot be compressed anyway, record that it was excluded too.
    for note in skipped_by(model, "all"):
        if note["name"] in excluded:
            note_skipped(model, note["name"], method, EXCLUDED)
    return chosen


def nothing_to_do(model: nn.Module, method: str) -> ParingError:
    """Return the error for a method that has no layer left, with the reasons."""
    reasons = name_some([f"{note['name']} ({note['reason']})" for note in skipped_by(model, method, "all")])
    return NothingToDoError(f"{method}: no layer is left to compress. {reasons or 'There is no conv or linear layer'}")
