"""Removing sets of a layer's inputs one by one, each time the set that least squares can best make up for.

This is Optimal Brain Surgeon for columns, as in ZipLM (Kurtic et al., 2023). Without the inputs S, and with the others
refitted, |X W'|^2 changes by tr(W_S ([H^-1]_SS)^-1 W_S'), where H = X'X. Here X holds the inputs, W is the
weight, ' is the transpose, and W_S are the columns of W that read the inputs S.
"""

import torch
from torch import Tensor

from paring.algorithms.reconstruction import steady_energy


class Elimination:
    """Tracks a layer's weight and inverse Hessian while units are removed. A unit is a set of the layer's inputs.

    `weight` is [O, D] and `hessian` is [D, D], for O outputs and D inputs. Row u of `columns` lists the inputs of unit
    u, padded with -1. `weighted` is F W, where F [O, O] says what errors cost: an error e in the outputs costs e' F e.
    `damping` is in units of each input's energy, which is its entry on the Hessian's diagonal.
    """

    def __init__(
        self, weight: Tensor, weighted: Tensor, hessian: Tensor, columns: Tensor, damping: float = 0.01
    ) -> None:
        # Each input is rescaled to about unit energy, and `refitted` scales back. `steady_energy` adds a little to
        # each energy, so that none is zero.
        self.input_norms = steady_energy(hessian).sqrt()
        hessian = hessian / self.input_norms / self.input_norms[:, None]
        hessian.diagonal().add_(damping)
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian)).contiguous()
        self.weight_and_weighted = (torch.cat([weight, weighted]) * self.input_norms).T.contiguous()
        """W' and (F W)' side by side, as [D, 2 O], for the normalised inputs."""
        largest_unit = max(int((columns >= 0).sum(1).max()), 1)
        # Sorting moves the padding to the end of each row, where the columns that are all padding are dropped.
        self.columns = columns.to(weight.device).sort(descending=True).values[:, :largest_unit]

    def costs(self) -> Tensor:
        """Return the cost of removing each unit next. A unit that is gone, or has no input in this layer, costs 0."""
        is_present = self.columns[:, 0] >= 0  # the units that still have an input
        columns = self.columns[is_present]
        valid = (columns >= 0).to(self.weight_and_weighted)
        # This is [H^-1]_SS for the inputs S of each unit, with zeros at the padding.
        blocks = self.inverse[columns[:, :, None], columns[:, None]] * valid[:, :, None] * valid[:, None]
        weights, weighted = (self.weight_and_weighted[columns] * valid[..., None]).chunk(2, -1)
        # Ones on the diagonal at the padding keep each block invertible.
        solved = torch.linalg.solve(blocks + (1 - valid).diag_embed(), weights @ weighted.mT)
        traces = solved.diagonal(dim1=1, dim2=2).sum(1)  # the trace in the module's formula, with F in it
        return self.weight_and_weighted.new_zeros(len(is_present)).masked_scatter(is_present, traces)

    def remove(self, units: Tensor) -> float:
        """Remove these units, refit the other inputs, and return the error that is added."""
        gone = self.columns[units].flatten()
        gone = gone[gone >= 0]
        self.columns[units] = -1  # a unit that is gone has only padding
        inverse_rows = self.inverse[gone]
        removed_weights = self.weight_and_weighted[gone]
        block_inverse = torch.linalg.inv(inverse_rows[:, gone])
        weights, weighted = removed_weights.chunk(2, -1)
        # This is [D, removed inputs]: how much of each removed input's weight every input takes over.
        takeover = inverse_rows.T @ block_inverse
        # Apply the Optimal Brain Surgeon's update, first to the weights and then to the inverse Hessian.
        self.weight_and_weighted.addmm_(takeover, removed_weights, alpha=-1).index_fill_(0, gone, 0)
        self.inverse.addmm_(takeover, inverse_rows, alpha=-1)
        # This is the same trace as in `costs`. Rounding errors could make it negative.
        return max(float((block_inverse @ weights * weighted).sum()), 0.0)

    def refitted(self) -> Tensor:
        """Return the weight [O, D], with the removed inputs at zero and the others making up for them."""
        return self.weight_and_weighted.chunk(2, -1)[0].T / self.input_norms
