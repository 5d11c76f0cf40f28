"""The one collector of a layer's input statistics, from which pruning, rounding and refitting all work."""

import torch
from torch import Tensor

_STRIP_HEIGHT = 512  # the number of the Hessian's rows that one matrix product computes
_NARROW = 256  # with up to this many inputs, several groups are multiplied faster from a contiguous copy


class Moments:
    """Sums over the rows of a layer's inputs X, which come in pieces of [groups, rows, inputs].

    A row is the inputs at one position, such as a token. Each group, such as one of a grouped conv, has its own sums.
    With ' for the transpose, `squares` is X'X and `total` is the sum of the rows. If the outputs Y that the layer
    should give are added too, `products` is Y'X. The properties give the means over the rows.
    """

    squares: Tensor
    total: Tensor
    products: Tensor | float = 0.0  # a plain zero until outputs are added
    count = 0  # the number of rows so far

    def add(self, rows: Tensor, outputs: Tensor | None = None) -> None:
        """Add `rows` to the sums, along with any `outputs`, which are [groups, rows, outputs].

        X'X is symmetric, so only its blocks on and above the diagonal are computed, and the others are mirrored.
        """
        groups, count, width = rows.shape
        if not count:
            return
        if not self.count:
            self.squares = rows.new_zeros(groups, width, width)
            self.total = rows.new_zeros(groups, 1, width)
        if outputs is not None:
            self.products = self.products + outputs.mT @ rows
        if groups > 1 and width <= _NARROW:
            rows = rows.contiguous()
        for start in range(0, width, _STRIP_HEIGHT):
            strip = slice(start, start + _STRIP_HEIGHT)
            product = rows[..., strip].mT @ rows[..., start:]
            self.squares[:, strip, start:] += product
            self.squares[:, strip.stop :, strip] += product[..., _STRIP_HEIGHT:].mT  # the mirror image
        self.total += rows.sum(1, keepdim=True)
        self.count += count

    @property
    def has_outputs(self) -> bool:
        return isinstance(self.products, Tensor)

    @property
    def hessian(self) -> Tensor:
        """The mean of x x' over the rows, as [groups, inputs, inputs]."""
        return self.squares / self.count

    @property
    def mean(self) -> Tensor:
        """The mean row, as [groups, 1, inputs]."""
        return self.total / self.count

    @property
    def cross(self) -> Tensor:
        """The mean of y x' over the rows, as [groups, outputs, inputs]."""
        return torch.as_tensor(self.products) / self.count

    def covariance(self, floor: float) -> Tensor:
        """Return the Hessian of the centred inputs, for a layer whose bias can make up for their mean.

        `floor` times the uncentred diagonal is added, so that floating-point error cannot give a constant input a
        negative variance.
        """
        hessian = self.hessian
        return hessian - self.mean.mT @ self.mean + (floor * hessian.diagonal(dim1=1, dim2=2)).diag_embed()
