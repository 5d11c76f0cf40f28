"""Pruning or rounding one linear layer, from the stats of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from paring.algorithms.reconstruction import Reconstruction, steady_energy
from paring.algorithms.rounding import compensated_round
from paring.algorithms.sparsegpt import sparsegpt
from paring.calibration.moments import Moments
from paring.formats.coded import Coded, Format
from paring.formats.nm import Pattern, nm_mask
from paring.formats.unstructured import ratio_mask


@dataclass
class LayerStats:
    hessian: Tensor
    """X'X over the tokens, for the inputs that the model gives as it is by now."""
    damping: float
    """In units of each input's own energy; for the papers' methods, of the mean."""

    @classmethod
    def of(cls, moments: Moments, damping: float, sample_damping: float) -> Self:
        """Few tokens show correlations that are not there, so `sample_damping` is added for each input per token."""
        hessian = moments.hessian[0]
        return cls(hessian, damping + sample_damping * len(hessian) / moments.count)

    @cached_property
    def reconstruction(self) -> Reconstruction:
        """Which the layers that share these inputs share too."""
        return Reconstruction(self.hessian[None], self.damping, steady=True)

    @cached_property
    def damped(self) -> Tensor:
        return self.hessian + (self.damping * steady_energy(self.hessian)).diag()

    @cached_property
    def factor(self) -> Tensor:
        return torch.linalg.cholesky(self.damped)  # type: ignore[no-any-return]

    @cached_property
    def uncompensated(self) -> Tensor:
        """What an error in each input's weight costs, after the inputs that are rounded later have made up for it."""
        order = self.damped.diagonal().argsort(descending=True, stable=True).flip(0)
        costs: Tensor = torch.linalg.cholesky(self.damped[order][:, order]).diagonal().square()
        return costs[order.argsort()]


@dataclass(frozen=True)
class Pruning:
    sparsity: float | None
    """None for `n`:`m`."""
    n: int
    m: int
    mask_algo: str
    solver: Literal["admm", "sparsegpt"] | None
    """None leaves the kept weights as they are."""
    iterations: int
    score: Callable[[Tensor, Tensor | None], Tensor] | None = None
    """Of a weight and its inputs' root mean square, in place of the magnitude."""

    @property
    def pattern(self) -> Pattern | None:
        dims = 1 if self.mask_algo == "mask_1d" else 2
        return {"n": self.n, "m": self.m, "dims": dims} if self.sparsity is None else None

    def mask(self, scores: Tensor) -> Tensor:
        if self.sparsity is None:
            return nm_mask(scores, self.n, self.m, self.mask_algo)
        return ratio_mask(scores, self.sparsity)

    def apply(self, weight: Tensor, kept: Tensor, stats: LayerStats | None, missed: Tensor | None) -> Tensor:
        """`missed` is (Y - X W')' X, for the outputs Y to aim at. Zeros outside `kept` stay."""
        if self.solver is None or stats is None:
            rms = None if stats is None else stats.hessian.diagonal().sqrt()[None]
            return weight * self.mask((weight.abs() if self.score is None else self.score(weight, rms)) * kept)
        if self.solver == "sparsegpt":
            groups = self.m if self.sparsity is None else None
            return sparsegpt(weight, stats.hessian, self.mask, groups, stats.damping)[0] * kept
        cross = weight @ stats.hessian + (0 if missed is None else missed)
        solved = stats.reconstruction.solve(
            weight[None], cross[None], lambda scores: (self.mask(scores[0] * kept) & kept)[None], self.iterations
        )
        return solved[0][0]


@dataclass(frozen=True)
class Rounding:
    form: Format
    rule: Literal["nearest", "gptq", "sequential"]
    searched: bool
    """Whether ranges are clipped where that loses less."""

    def apply(self, weight: Tensor, kept: Tensor, stats: LayerStats | None, missed: Tensor | None) -> Coded:
        if stats is not None and missed is not None and kept.all():
            weight = weight + torch.cholesky_solve(missed.T, stats.factor).T
        costs = torch.ones_like(weight[0]) if stats is None else stats.hessian.diagonal()
        parts = self.form.fitted(weight, costs if self.searched else None)
        if self.rule == "nearest" or stats is None:
            return self.form.coded(weight, parts)
        grid = self.form.grid(parts)

        def spread(part: Tensor) -> Tensor:
            return part.expand(-1, -1, weight.shape[1] // part.shape[1]).flatten(1)[None]

        offset = 0.0 if grid.offset is None else spread(grid.offset)
        hessian, damping = (stats.hessian, stats.damping) if self.rule == "gptq" else (stats.damped, 0.0)
        rounded = compensated_round(
            weight[None] + offset,
            hessian[None],
            spread(grid.divisor),
            spread(grid.high),
            kept[None],
            damping=damping,
            low=spread(grid.low),
            polish=self.rule == "sequential" or not kept.all(),
            rounding=self.form.nearest,
        )
        return self.form.coded((rounded - offset)[0], parts)
