"""How much of a model a method reached, and a warning where that is far from what was asked."""

import warnings
from collections.abc import Iterable, Mapping

from torch import nn

from paring.errors import ParingWarning, name_some
from paring.layers.compressed import CompressedLayer
from paring.layers.recipe import recipe_of

EXCLUDED, UNSELECTED, UNMAPPED = "excluded", "its type is not selected", "it is not in the map of ratios"
UNUSED = "it does not run in evaluation"
OUTSIDE = "it lies outside the blocks; see blocks.also"
_MOST_MISSED = 0.2  # of the weights
_SLACK = 0.05  # in sparsity


def weights_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter of two or more dimensions, whatever owns it. A shared one appears once."""
    lazy = nn.parameter.UninitializedParameter
    return {name: p for name, p in model.named_parameters() if not isinstance(p, lazy) and p.dim() > 1}


def owns(entry: str, parameter: str) -> bool:
    """Whether an entry in the list of skipped layers stands for this parameter."""
    owner = parameter.partition("parametrizations.")[0].rpartition(".")[0]
    return entry in (owner, parameter)


def warn_if_missed(model: nn.Module, method: str, layers: Iterable[CompressedLayer]) -> None:
    """Warn if `layers` leave out much that the user did not leave out."""
    reached = {id(layer.parameter) for layer in layers}
    notes = [entry for entry in recipe_of(model).get("skipped", []) if entry["method"] in (method, "all")]
    total, missed = 0, dict[str, int]()
    for name, weight in weights_of(model).items():
        reasons = [] if id(weight) in reached else [e["reason"] for e in notes if owns(e["name"], name)]
        if not {EXCLUDED, UNSELECTED, UNMAPPED, UNUSED, OUTSIDE}.intersection(reasons):
            total += weight.numel()
            for reason in reasons[:1]:
                missed[reason] = missed.get(reason, 0) + weight.numel()
    if sum(missed.values()) > _MOST_MISSED * total:
        causes = name_some([f"{reason} ({missed[reason]:,})" for reason in sorted(missed, key=lambda r: -missed[r])], 3)
        reach = f"{total - sum(missed.values()):,} of {total:,} weights ({1 - sum(missed.values()) / total:.1%})"
        warnings.warn(f"{method} reached only {reach}. Left out: {causes}", ParingWarning, stacklevel=4)


def warn_if_off_target(layers: Mapping[str, CompressedLayer], wanted: float | Mapping[str, float] | None) -> None:
    """Warn if the masks hold far more or fewer zeros than `wanted`; with None, if they hold none."""
    masks = {name: layer.mask for name, layer in layers.items() if layer.mask is not None}
    total = sum(mask.numel() for mask in masks.values())
    zeros = 1 - sum(int(mask.sum()) for mask in masks.values()) / total
    if isinstance(wanted, Mapping):
        wanted = sum(wanted[name] * mask.numel() for name, mask in masks.items()) / total
    if wanted is None and not zeros:
        warnings.warn("no weight is below the threshold, so nothing was pruned", ParingWarning, stacklevel=3)
    elif wanted is not None and abs(zeros - wanted) > _SLACK:
        cause = "earlier zeros are kept" if zeros > wanted else "no layer is emptied"
        message = f"the sparsity is {zeros:.1%} instead of {wanted:.1%}, since {cause} and blocks go whole"
        warnings.warn(message, ParingWarning, stacklevel=3)
