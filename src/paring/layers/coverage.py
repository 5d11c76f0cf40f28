"""How much of a model a method reached, and a warning where that is far from what was asked."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import nn

from paring.errors import name_some, warn
from paring.layers.compressed import CompressedLayer
from paring.layers.recipe import skipped_by

WantedSparsity = float | Mapping[str, float] | None
"""One share of zeros for all layers together, a share for each layer's name, or None if a threshold decides."""

# Reasons for skipping a layer that deserve no warning.
EXCLUDED = "excluded"
UNSELECTED = "its type is not selected"
UNMAPPED = "it is not in the map of ratios"
UNUSED = "it does not run in evaluation"
OUTSIDE = "it lies outside the blocks; see blocks.also"  # a language model's transformer blocks

_MOST_MISSED = 0.2  # the share of the weights that a method may miss without a warning
_SPARSITY_TOLERANCE = 0.05  # how far the sparsity may be from its target without a warning


def weights_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return every parameter of two or more dimensions, whatever owns it. A shared one appears once."""
    lazy = nn.parameter.UninitializedParameter
    return {name: p for name, p in model.named_parameters() if not isinstance(p, lazy) and p.dim() > 1}


def owner_of(parameter: str) -> str:
    """Return the path of the module that a parameter belongs to.

    That is `conv` both for `conv.weight` and for `conv.parametrizations.weight.original`.
    """
    return parameter.partition("parametrizations.")[0].rpartition(".")[0]


def owns(entry: str, parameter: str) -> bool:
    """Return whether `entry`, a name in the list of skipped layers, is this parameter or the module that has it."""
    return entry in (owner_of(parameter), parameter)


def warn_if_missed(model: nn.Module, method: str, layers: Iterable[CompressedLayer]) -> None:
    """Warn if `layers`, which `method` reached, miss many of the weights that the user did not choose to leave out."""
    reached = {layer.parameter for layer in layers}
    notes = skipped_by(model, method, "all")  # why this method, or every method, has skipped each layer
    total = 0  # the number of weights, without those that were skipped for a reason that deserves no warning
    missed: Counter[str] = Counter()  # how many of them were skipped, by the reason
    for name, weight in weights_of(model).items():
        reasons = [] if weight in reached else [note["reason"] for note in notes if owns(note["name"], name)]
        if {EXCLUDED, UNSELECTED, UNMAPPED, UNUSED, OUTSIDE}.isdisjoint(reasons):
            total += weight.numel()
            if reasons:
                missed[reasons[0]] += weight.numel()
    if missed.total() > _MOST_MISSED * total:
        causes = name_some([f"{reason} ({count:,})" for reason, count in missed.most_common()], limit=3)
        reach = f"{total - missed.total():,} of {total:,} weights ({1 - missed.total() / total:.1%})"
        warn(f"{method} reached only {reach}. Left out: {causes}", stacklevel=4)


def warn_if_off_target(layers: Mapping[str, CompressedLayer], wanted: WantedSparsity) -> None:
    """Warn if the masks hold far more or far fewer zeros than `wanted`. If that is None, warn if they hold none."""
    # A mask is True for each weight that is kept.
    masks = {name: layer.mask for name, layer in layers.items() if layer.mask is not None}
    total = sum(mask.numel() for mask in masks.values())
    sparsity = 1 - sum(int(mask.sum()) for mask in masks.values()) / total
    if isinstance(wanted, Mapping):
        wanted = sum(wanted[name] * mask.numel() for name, mask in masks.items()) / total
    if wanted is None and sparsity == 0:
        warn("no weight is below the threshold, so nothing was pruned", stacklevel=3)
    elif wanted is not None and abs(sparsity - wanted) > _SPARSITY_TOLERANCE:
        cause = "earlier zeros are kept" if sparsity > wanted else "no layer is emptied"
        # The message's "blocks" are patches of weights that are pruned together, and not transformer blocks.
        message = f"the sparsity is {sparsity:.1%} instead of {wanted:.1%}, since {cause} and blocks go whole"
        warn(message, stacklevel=3)
