"""The ways in which a sensitivity scan damages one layer, by pruning or rounding it, to see what the model loses.

`Deployed` holds a layer's weight and bias as evaluation computes with them, followed by their scales, if any.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import torch
from torch import Tensor

from paring.errors import ParingError, require_choice
from paring.formats.integers import MIN_SCALE, fake_quantize, levels, require_bits
from paring.formats.nm import nm_mask, require_pattern
from paring.formats.unstructured import ratio_mask, require_sparsity
from paring.graph.weights import per_row
from paring.layers.compressed import Deployed
from paring.records.scans import Point

KINDS = ("unstructured", "nm", "filter", "bits")


@dataclass(frozen=True)
class Probe:
    """One way to damage a layer.

    The meaning of `level` depends on `kind`. For `nm` it is the number of weights kept in each group of `m`, for `bits`
    it is the number of bits of a weight, and otherwise it is a sparsity: the share of single weights (`unstructured`)
    or of whole output channels (`filter`) that are zeroed.
    """

    kind: str
    level: float
    m: int = 4

    def __post_init__(self) -> None:
        require_choice("sensitivity kind", self.kind, KINDS)
        if self.kind == "nm":
            require_pattern(int(self.level), self.m)
        elif self.kind == "bits":
            require_bits(self.level)
        else:
            require_sparsity(self.level)

    @property
    def point(self) -> Point:
        """Return the probe's level, under the keys that a point of a sensitivity curve has for it."""
        if self.kind == "nm":
            return {"sparsity": 1 - self.level / self.m, "n": self.level, "m": self.m}
        return {"bits" if self.kind == "bits" else "sparsity": self.level}

    def fits(self, weight: Tensor) -> bool:
        """Return whether the weight has enough input channels for this probe."""
        return self.kind != "nm" or weight.shape[1] >= self.m

    def damage(self, raw: Tensor, folded: Deployed) -> tuple[Tensor, Tensor | None]:
        """Return the damaged weight and bias.

        `raw` is the layer's own weight, whose magnitudes decide what is pruned. `folded` holds the weight and the bias
        with any batch norm folded in, and it is those that are damaged.
        """
        weight, bias, *_ = folded
        if self.kind == "bits":
            low, high = levels(int(self.level), signed=True)  # the lowest and the highest integer of this many bits
            scale = (weight.abs().flatten(1).amax(1) / high).clamp_min(MIN_SCALE)
            return fake_quantize(weight, per_row(scale, weight), low, high), bias
        if self.kind == "filter":  # a filter's folded bias is zeroed too, as if its channel were removed
            kept = ratio_mask(raw.abs().flatten(1).sum(1), self.level)
            return weight * per_row(kept, weight), (None if bias is None else bias * kept)
        mask = nm_mask(raw, int(self.level), self.m) if self.kind == "nm" else ratio_mask(raw.abs(), self.level)
        return torch.where(mask, weight, 0.0), bias


def probes_for(kind: str, values: Sequence[float], m: int = 4) -> list[Probe]:
    """Return a probe for each level, from the mildest to the harshest."""
    if not values:
        raise ParingError(f"a {kind} scan needs at least one level")
    # For `nm` and `bits` a level counts what is kept, so the highest is the mildest.
    return [Probe(kind, value, m) for value in sorted(set(values), reverse=kind in ("nm", "bits"))]


def multiples_below_one(delta_rate: float) -> list[float]:
    """Return the positive multiples of `delta_rate` that are below one."""
    if not 0 < delta_rate < 1:
        raise ParingError(f"delta_rate={delta_rate} must be above 0 and below 1")
    multiples = (round(delta_rate * times, 10) for times in count(1))  # rounded, so that 3 x 0.2 is 0.6
    return list(takewhile(lambda multiple: multiple < 1, multiples))
