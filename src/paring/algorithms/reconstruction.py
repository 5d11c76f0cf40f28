"""Second-order pruning of one layer: the sparse W that minimises |X W' - Y|^2.

This is the layer-wise problem of Optimal Brain Compression and SparseGPT. It is solved by ADMM with a
growing penalty, as in ALPS (Meng et al., 2024), which takes any pattern as a projection and needs memory
for a few D x D matrices only. Shapes: G conv groups, O outputs per group, D inputs per output.

X holds the layer's inputs, Y the outputs that it should give, and ' is the transpose. The solver needs only X'X, called
`hessian`, and Y'X, called `cross`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Projection = Callable[[Tensor], Tensor]
"""A function that takes non-negative scores, and returns the mask that keeps the highest that its pattern allows."""


def steady_energy(hessian: Tensor) -> Tensor:
    """Return each input's energy (the Hessian's diagonal) plus a twentieth of the mean energy, to scale the damping.

    Without that addition, an input that is nearly always zero would get a huge weight. Such a weight fits the sample's
    noise, and once it is quantized it sets the scale of its whole row.
    """
    energy = hessian.diagonal(dim1=-2, dim2=-1)
    return energy + 0.05 * energy.mean(-1, keepdim=True) + 1e-20


def _refit(weight: Tensor, mask: Tensor, hessian: Tensor, cross: Tensor, iterations: int) -> Tensor:
    """Fit the kept weights by least squares, with conjugate gradients on all rows at once."""
    residual = (cross - weight @ hessian) * mask
    direction = residual
    squared_norm = residual.square().sum(-1, keepdim=True)
    for _ in range(iterations):
        hessian_direction = (direction @ hessian) * mask
        step = squared_norm / (direction * hessian_direction).sum(-1, keepdim=True).clamp_min(1e-30)
        weight = weight + step * direction
        residual = residual - step * hessian_direction
        previous_squared_norm = squared_norm
        squared_norm = residual.square().sum(-1, keepdim=True)
        direction = residual + squared_norm / previous_squared_norm.clamp_min(1e-30) * direction
    return weight


class Reconstruction:
    """Holds the eigendecomposition of one Hessian, X'X [G, D, D], and prunes any weight that has those inputs.

    `damping` pulls the solution towards the given weight. It is in units of each input's energy, which is taken from
    `steady_energy` if `steady` is set.
    """

    def __init__(self, hessian: Tensor, damping: float = 0.01, *, steady: bool = False) -> None:
        if steady:
            energy = steady_energy(hessian)
        else:
            energy = hessian.diagonal(dim1=1, dim2=2)
            # The floor avoids a division by zero for an input that is always zero.
            energy = energy.clamp_min(1e-8 * energy.amax(1, keepdim=True) + 1e-20)
        # Each input is rescaled to unit energy. `solve` works in those units, and converts its result back.
        self.input_norms = energy.sqrt()[:, None]
        self.damping = damping
        hessian = hessian / self.input_norms / self.input_norms.mT
        hessian.diagonal(dim1=1, dim2=2).add_(damping)
        self.hessian = hessian
        values, vectors = torch.linalg.eigh(hessian.cpu() if hessian.is_mps else hessian)  # MPS has no `eigh`
        self.values = values.to(hessian).clamp_min(damping)[:, None]  # the eigenvalues, as [G, 1, D]
        self.vectors = vectors.to(hessian)

    def solve(self, weight: Tensor, cross: Tensor, project: Projection, iterations: int = 100) -> tuple[Tensor, Tensor]:
        """Return the sparse weight and its mask, starting from the dense `weight`. That and `cross` are [G, O, D]."""
        weight = weight * self.input_norms
        cross = cross / self.input_norms + self.damping * weight
        mask = project(weight.abs())
        sparse = weight * mask
        dual = torch.zeros_like(weight)
        for penalty in torch.logspace(-2, 1, iterations).tolist():  # it grows from 0.01 to 10
            # One step of ADMM: fit without the mask, project onto the pattern, and add the gap to the dual variable.
            # The fit multiplies by the inverse of (hessian + penalty * I), which the eigenvectors give for any penalty.
            unmasked = ((cross + penalty * sparse - dual) @ self.vectors / (self.values + penalty)) @ self.vectors.mT
            proposal = unmasked + dual / penalty
            mask = project(proposal.abs())
            sparse = proposal * mask
            dual += penalty * (unmasked - sparse)
        # With the mask settled, fit the kept weights once more, without the penalty.
        return _refit(sparse, mask, self.hessian, cross, max(iterations // 4, 10)) / self.input_norms, mask
