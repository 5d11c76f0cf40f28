"""Pruning or rounding one linear layer, from the statistics of its inputs.

The layer computes X W', where X is [tokens, inputs], the weight W is [outputs, inputs], and ' is the transpose. An
input's energy is its mean square, which is its entry on the diagonal of the Hessian.

Several of the algorithms also serve grouped convs, and so take a first axis for the groups. A linear layer is a single
group, which is why `[None]` adds that axis to their arguments and `[0]` takes it off their results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from paring.algorithms.reconstruction import Reconstruction, steady_energy
from paring.algorithms.rounding import compensated_round, shrink_correlations
from paring.algorithms.sparsegpt import sparsegpt
from paring.calibration.moments import Moments
from paring.formats.coded import Coded, Format, nonzero_scale
from paring.formats.nm import Pattern, nm_mask
from paring.formats.unstructured import ratio_mask

DAMPING = 0.01
"""The usual damping of a Hessian, as a share of its diagonal."""


@dataclass
class LayerStats:
    """The Hessian of a layer's inputs, and the factorisations of it that the solvers need."""

    hessian: Tensor
    """The mean of X'X over the tokens. X are the inputs in the model as compressed so far."""
    damping: float
    """What is added to the Hessian's diagonal, as a share of each input's own energy.

    SparseGPT and GPTQ take it as a share of the mean energy instead, as their papers do.
    """
    tokens: int  # how many tokens the means are taken over
    cross: Tensor | None = None
    """The mean of E'X, for an error E that the new weight is to make up for.

    If it is None, the new weight only has to give the outputs that the old one gives on the same inputs.
    """
    is_output_error: bool = False
    """Whether E is the error of the layer's outputs, and not that of its inputs."""

    @classmethod
    def of(
        cls, moments: Moments, sample_damping: float, damping: float = DAMPING, *, is_output_error: bool = False
    ) -> Self:
        """Return the stats of these moments. Any outputs that were added to the moments are taken as the error E.

        Few tokens show correlations that are not there, so `sample_damping` * inputs / tokens is added to `damping`.
        """
        hessian = moments.hessian[0]
        cross = moments.cross[0] if moments.has_outputs else None
        total_damping = damping + sample_damping * len(hessian) / moments.count
        return cls(hessian, total_damping, moments.count, cross, is_output_error)

    @cached_property
    def reconstruction(self) -> Reconstruction:
        """The ADMM solver, which all layers with these inputs share."""
        return Reconstruction(self.hessian[None], self.damping, steady=True)

    @cached_property
    def damped(self) -> Tensor:
        """The Hessian with its damping. `steady_energy` adds a little to each energy, so that no input goes without."""
        return self.hessian + (self.damping * steady_energy(self.hessian)).diag()

    @cached_property
    def factor(self) -> Tensor:
        """The lower Cholesky factor of the damped Hessian."""
        return torch.linalg.cholesky(self.damped)  # type: ignore[no-any-return]

    def residual_cross(self, weight: Tensor) -> Tensor:
        """Return the mean of (Y - X W')' X, which says how the weight W misses the outputs Y that the fit aims at."""
        assert self.cross is not None
        if self.is_output_error:
            return self.cross
        return weight @ self.cross  # the weight maps input errors to output errors

    def corrected(self, weight: Tensor) -> Tensor:
        """Return the weight, changed by least squares to make up for what it misses."""
        return weight + torch.cholesky_solve(self.residual_cross(weight).T, self.factor).T

    @cached_property
    def input_costs(self) -> Tensor:
        """Return the cost of an error in each input's weight, once the inputs rounded later have made up for it.

        In GPTQ, those costs are the squared diagonal of the Cholesky factor, with the inputs in reverse order.
        """
        # The input with the most energy is rounded first, and this is the reverse of that order.
        order = self.damped.diagonal().argsort(descending=True, stable=True).flip(0)
        costs: Tensor = torch.linalg.cholesky(self.damped[order][:, order]).diagonal().square()
        return costs[order.argsort()]


@dataclass(frozen=True)
class Pruning:
    """How one layer is pruned."""

    sparsity: float | None
    """The share of zeros, or None to keep `n` weights in each group of `m`."""
    n: int
    m: int
    mask_algo: str  # "mask_1d" for N:M along each row, or a name for N:M along both rows and columns
    solver: Literal["admm", "sparsegpt"] | None
    """What refits the kept weights to make up for the pruned ones. None leaves them as they are."""
    iterations: int  # of ADMM
    score: Callable[[Tensor, Tensor | None], Tensor] | None = None
    """A function that scores a weight, given its inputs' root mean square. If None, the magnitude is the score."""

    @property
    def pattern(self) -> Pattern | None:
        """Return the N:M pattern as it is stored, or None for unstructured pruning."""
        dims = 1 if self.mask_algo == "mask_1d" else 2
        return {"n": self.n, "m": self.m, "dims": dims} if self.sparsity is None else None

    def mask(self, scores: Tensor) -> Tensor:
        """Return the mask that keeps the weights with the highest scores."""
        if self.sparsity is None:
            return nm_mask(scores, self.n, self.m, self.mask_algo)
        return ratio_mask(scores, self.sparsity)

    def apply(self, weight: Tensor, kept: Tensor, stats: LayerStats | None) -> Tensor:
        """Return the pruned weight. It is zero wherever the mask `kept` is false. `stats` is None without data."""
        if self.solver is None or stats is None:
            rms = None if stats is None else stats.hessian.diagonal().sqrt()[None]
            scores = weight.abs() if self.score is None else self.score(weight, rms)
            return weight * self.mask(scores * kept)
        if self.solver == "sparsegpt":
            group_size = self.m if self.sparsity is None else None
            # `sparsegpt` returns the weight and its mask, and does not know of `kept`.
            return sparsegpt(weight, stats.hessian, self.mask, group_size, stats.damping)[0] * kept
        cross = weight @ stats.hessian  # the mean of Y'X, for the outputs Y that the solver is to reproduce
        if stats.cross is not None:
            cross += stats.residual_cross(weight)
        sparse, _ = stats.reconstruction.solve(
            weight[None], cross[None], lambda scores: (self.mask(scores[0] * kept) & kept)[None], self.iterations
        )
        return sparse[0]


@dataclass(frozen=True)
class LayerRounding:
    """How one layer is rounded."""

    form: Format  # the number format, in which each group of neighbouring inputs has a scale
    rule: Literal["nearest", "gptq", "sequential"]
    """How levels are chosen. The last two pass each input's rounding error on to the inputs that are rounded later.

    They differ in how they damp the Hessian, and in that "sequential" always polishes its result.
    """
    searched: bool
    """Whether each group's range is searched for, so that its largest weights are clipped if that loses less."""

    def apply(self, weight: Tensor, kept: Tensor, stats: LayerStats | None) -> Coded:
        """Return the rounded weight. Pruned weights, for which the mask `kept` is false, stay zero."""
        # First make up for the error E, if the stats have one. A pruned layer skips this, as it would lose its zeros.
        if stats is not None and stats.cross is not None and kept.all():
            weight = stats.corrected(weight)
        # `costs` says how much an error counts for each input. `parts` are the format's scales, and any offsets.
        costs = torch.ones_like(weight[0]) if stats is None else stats.hessian.diagonal()
        parts = self.form.fitted(weight, costs if self.searched else None)
        if self.rule == "nearest" or stats is None:
            return self.form.coded(weight, parts)
        grid = self.form.grid(parts)  # each group's scale, offset, and lowest and highest level
        shifted = grid.shifted(weight)  # the weight plus any offsets, as [outputs, groups, inputs of one group]

        def spread(by_group: Tensor | int) -> Tensor:
            """Repeat each group's value for its inputs, as [1, outputs, inputs]."""
            return torch.as_tensor(by_group).to(weight).expand_as(shifted).flatten(1)[None]

        if self.rule == "gptq":
            hessian = stats.hessian.clone()
            damping = stats.damping
            shrink_correlations(hessian[None], stats.tokens)  # takes out, in place, the part that is due to chance
        else:
            hessian = stats.damped
            damping = 0.0  # this Hessian has its damping already
        rounded = compensated_round(
            spread(shifted),
            hessian[None],
            spread(nonzero_scale(grid.scale)),
            spread(grid.high),
            kept[None],
            damping=damping,
            low=spread(grid.low),
            # Polishing is a further pass, which lowers the remaining error by coordinate descent. A pruned layer
            # always gets it, to win back the error that was moved onto its zeros.
            polish=self.rule == "sequential" or not kept.all(),
            rounding=self.form.nearest,
        )
        if grid.offset is not None:
            rounded -= spread(grid.offset)
        return self.form.coded(rounded[0], parts)
