"""Choosing layers by type and by whole-name glob."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from paring.errors import NothingToDoError, ParingError, name_some, require_choice
from paring.graph.weights import TABLES, TurnedLinear
from paring.layers.compressed import COMPRESSED_TYPES, CompressedLayer, CompressedMatrix
from paring.layers.coverage import EXCLUDED, UNSELECTED
from paring.layers.recipe import note_skipped, recipe_of

Value = TypeVar("Value")
LayerTypes = Sequence[str | type[nn.Module]]
_TYPE_NAMES: dict[str, type[nn.Module]] = {
    **{kind.__name__: kind for kind in COMPRESSED_TYPES},
    **{kind.__name__: kind for kind in (nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell)},
    "Conv1D": nn.Conv1d,  # Paddle's spellings
    "Conv2D": nn.Conv2d,
}


def matching(model: nn.Module, globs: Collection[str], option: str) -> set[str]:
    """The layers that any of `globs` names. `@first` and `@last` are the first and last layer to run.

    Embeddings do not count as either. The name of a recurrent module stands for all its matrices.
    """
    recipe = recipe_of(model)
    names = list(recipe["layers"])
    known = names + [entry["name"] for entry in recipe.get("skipped", []) if entry["method"] == "all"]
    layers = {name: model.get_submodule(name) for name in names}
    owners = {name: name.rpartition(".")[0] for name, layer in layers.items() if isinstance(layer, CompressedMatrix)}
    computing = [name for name in names if not isinstance(layers[name], TABLES)]
    found: set[str] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        ends = {"@first": computing[:1], "@last": computing[-1:]}
        hits = ends.get(glob) or [n for n in known if any(fnmatchcase(m, str(glob)) for m in (n, owners.get(n, n)))]
        if not hits:
            raise ParingError(
                f"{option}: {glob!r} matches no layer. A pattern must match a whole name, as 'layer1.*' "
                f"does. The layers are: {name_some(names, 12)}"
            )
        found.update(hits)
    return found


def per_layer(model: nn.Module, values: Mapping[str, Value], option: str) -> dict[str, Value]:
    """Expand a map from globs to values. An exact name wins, then the first glob that matches, then `*`."""
    names = recipe_of(model)["layers"]
    result: dict[str, Value] = {}
    for glob in sorted(values, key=lambda glob: (glob not in names, glob == "*")):
        for name in matching(model, [glob], option):
            result.setdefault(name, values[glob])
    return {name: result[name] for name in names if name in result}


def select(
    model: nn.Module,
    layers: Mapping[str, CompressedLayer],
    method: str,
    *,
    exclude: Collection[str] = (),
    layer_types: LayerTypes | None = None,
) -> dict[str, CompressedLayer]:
    """The layers that `method` should act on. The others are noted as skipped."""
    kinds = []
    for kind in layer_types or ():
        require_choice(
            "layer type", kind, _TYPE_NAMES if isinstance(kind, str) else dict.fromkeys(_TYPE_NAMES.values())
        )
        kinds.append(_TYPE_NAMES[kind] if isinstance(kind, str) else kind)
    kinds += [TurnedLinear] * ("Conv1D" in (layer_types or ()))
    if nn.Linear in kinds:
        kinds.append(nn.MultiheadAttention)
    excluded = matching(model, exclude, f"{method}.exclude")
    chosen = {}
    for name, layer in layers.items():
        if name in excluded:
            note_skipped(model, name, method, EXCLUDED)
        elif layer_types is not None and not isinstance(layer.holder, tuple(kinds)):
            note_skipped(model, name, method, UNSELECTED)
        else:
            chosen[name] = layer
    for name in [e["name"] for e in recipe_of(model).get("skipped", []) if e["method"] == "all"]:
        if name in excluded:
            note_skipped(model, name, method, EXCLUDED)
    return chosen


def nothing_to_do(model: nn.Module, method: str) -> ParingError:
    skipped = [entry for entry in recipe_of(model).get("skipped", []) if entry["method"] in (method, "all")]
    reasons = name_some([f"{entry['name']} ({entry['reason']})" for entry in skipped])
    return NothingToDoError(f"{method}: no layer is left to compress. {reasons or 'There is no conv or linear layer'}")
