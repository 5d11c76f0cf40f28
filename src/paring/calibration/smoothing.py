"""SmoothQuant (Xiao et al., 2023): x W' = (x / s) (W s)', with an s that evens out the channels of x.

x is a layer's input, W is its weight, and ' is the transpose. s has a factor for each input channel. If one channel of
x reaches 100 and the others reach 1, rounding x to one grid of values loses the small channels. Dividing the large one
by 10, and multiplying its weights by 10, leaves the output the same and makes that grid ten times finer.

A candidate is one choice of s. Several are tried, and the one with the least rounding noise is taken. Rounding to a
grid adds noise whose mean square is step^2 / 12.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from paring.algorithms.ranges import squared_rounding_errors
from paring.graph.calls import call
from paring.graph.inputs import Inputs
from paring.graph.weights import channel_axis
from paring.layers.compressed import CompressedLayer, layer_at
from paring.layers.recipe import recipe_of
from paring.layers.watching import hooked
from paring.system.progress import counted

_FLOOR = 1e-3  # a nearly silent channel is treated as if it had this share of the largest peak
_WEIGHT_HARM = 0.25  # the share of the weights' rounding noise that error compensation or training does not cancel
_VALUES_IN_CACHE = 1 << 16  # this many values stay in the processor's cache while every candidate is tried on them


def _floored(peaks: Tensor) -> Tensor:
    return peaks.clamp_min(_FLOOR * peaks.max()).clamp_min(1e-20)


def _candidates(peaks: Tensor, weight: Tensor) -> Tensor:
    """Return a row of factors for each candidate. Each row has a geometric mean of 1.

    There are three kinds: all ones, SmoothQuant's max|x|^a / max|W|^(1 - a), and factors that shrink only the largest
    channels. `peaks` is [2, channels]: the input's largest magnitudes below and above zero.
    """
    # The largest magnitude for each input channel: `x` in the input, and `w` in the weight.
    x = _floored(peaks.amax(0))
    w = _floored(weight.abs().amax(0))
    balanced = (x**a / w ** (1 - a) for a in (0.25, 0.5, 0.75, 1))
    shrinking_largest = (x.clamp_min(x.quantile(share)) ** a for share in (0.5, 0.9, 0.99) for a in (0.5, 0.75, 1))
    candidates = torch.stack([torch.ones_like(x), *balanced, *shrinking_largest])
    return candidates / candidates.log().mean(1, keepdim=True).exp()


def weight_noise(weight: Tensor, squares: Tensor, candidates: Tensor, weight_high: int) -> Tensor:
    """Return the noise that rounding `weight` [outputs, inputs] leaves in the outputs, for each row of factors.

    `squares` has the mean square of each input channel, and `weight_high` is the weights' highest level.
    """
    steps = torch.stack([(weight * factors).abs().amax(1) / weight_high for factors in candidates])
    # `steps` is [candidates, outputs]. Each weight's noise is multiplied by the mean square of its divided input.
    return steps.square().sum(1) / 12 * (squares / candidates**2).sum(1)


def best_factors(
    peaks: Tensor, squares: Tensor, weight: Tensor, input_steps: int, weight_high: int, errors: Tensor | None = None
) -> Tensor:
    """Return the candidate with which the two grids add the least noise to the output.

    `peaks` is [2, channels]: the input's largest magnitudes below and above zero. `squares` has each channel's mean
    square. `errors` is [candidates, channels]: the measured mean squared error of rounding the input. If it is not
    given, that error is taken to be scale^2 / 12. `input_steps` counts the steps of the input's grid from end to end,
    and `weight_high` is the weights' highest level.
    """
    candidates = _candidates(peaks, weight)
    if errors is None:
        widths = (peaks / candidates[:, None]).amax(2).sum(1, keepdim=True)  # of each candidate's grid, from end to end
        errors = (widths / input_steps * candidates).square() / 12
    from_weights = _WEIGHT_HARM * weight_noise(weight, squares, candidates, weight_high)
    # An input's error reaches the output through the weights that read it.
    return candidates[int((errors @ weight.square().sum(0) + from_weights).argmin())]


class _InputCollector:
    """A forward hook for a layer's input quantizer, which collects what `best_factors` needs.

    It keeps each channel's peaks and sum of squares over `rows_seen` rows. A row is the input at one position, such as
    a token. After `start_measuring`, it also sums each candidate's rounding error over `rows_tried` rows.

    The constructor resets the layer's factors to 1, so that the quantizer sees the undivided input.
    """

    peaks = torch.zeros(())
    squares = torch.zeros(())
    rows_seen = 0
    errors = torch.zeros(())
    rows_tried = 0

    def __init__(self, layer: CompressedLayer) -> None:
        assert layer.input_quantizer is not None and layer.weight_quantizer is not None and layer.smoothing is not None
        self.layer = layer
        self.factors = layer.smoothing.fill_(1)
        self.quantizer = layer.input_quantizer
        self.input_steps = 2**self.quantizer.bits - 1
        self.weight_high = layer.weight_quantizer.bounds[1]
        self.grids: list[tuple[Tensor, float, float]] = []  # empty until `start_measuring`

    def weight(self) -> Tensor:
        """Return the layer's weight as [outputs, inputs]."""
        return self.layer.masked_weight().float().flatten(1)

    def start_measuring(self) -> None:
        """Fix each candidate's grid from the peaks so far, as (each channel's scale, lowest level, highest level)."""
        if self.peaks.isfinite().all() and self.peaks.any():
            for factors in _candidates(self.peaks, self.weight()):
                below, above = (self.peaks / factors).amax(1).tolist()
                scale = (below + above) / self.input_steps
                self.grids.append((scale * factors, -below / scale, above / scale))

    def __call__(self, module: nn.Module, args: object, x: Tensor) -> None:
        if not x.numel():
            return
        rows = x.float().movedim(channel_axis(self.layer), -1).reshape(-1, len(self.factors))
        peaks = torch.stack([-rows.amin(0), rows.amax(0)]).clamp_min(0)
        # Without a zero point, a grid that has to cover negative values reaches equally far on both sides.
        if not self.quantizer.asymmetric and peaks[0].any():
            peaks = peaks.amax(0).expand(2, -1)
        self.peaks = torch.maximum(self.peaks, peaks)
        self.squares = self.squares + rows.square().sum(0)
        self.rows_seen += len(rows)
        if self.grids:  # `start_measuring` has fixed them
            self._add_errors(rows)

    def _add_errors(self, rows: Tensor) -> None:
        """Add the squared error that each candidate's grid causes in each channel of `rows`."""
        rows_at_once = max(_VALUES_IN_CACHE // rows.shape[1], 1) if rows.is_cpu else len(rows)
        for part in rows.split(rows_at_once):
            errors = [squared_rounding_errors(part, *grid).sum(0) for grid in self.grids]
            self.errors = self.errors + torch.stack(errors)
            self.rows_tried += len(part)

    def set_factors(self) -> None:
        """Give the layer the best factors, unless it did not run or saw values that are not finite."""
        if self.rows_seen and self.peaks.isfinite().all():
            errors = self.errors / self.rows_tried if self.rows_tried else None
            factors = best_factors(
                self.peaks, self.squares / self.rows_seen, self.weight(), self.input_steps, self.weight_high, errors
            )
            self.factors.copy_(factors)


def smoothed_layers(model: nn.Module) -> list[CompressedLayer]:
    """Return the layers that divide their own input by factors."""
    return [layer_at(model, name) for name in recipe_of(model)["quant"].get("smoothed", ())]


def smooth(model: nn.Module, batches: Sequence[Inputs]) -> None:
    """Set the factors of each layer that has them. The model must be in evaluation, with its quantizers bypassed.

    Strong smoothing brings every channel's peak to the end of the grid, where new samples are clipped. So the
    candidates are judged on the first quarter of the batches, with grids that are set from the other batches. If there
    is only one batch, it is used for both.
    """
    held_out = max(len(batches) // 4, 1)  # the number of batches on which the candidates are judged
    first_for_grids = held_out if len(batches) > 1 else 0
    collectors = [_InputCollector(layer) for layer in smoothed_layers(model)]
    with hooked({collector.quantizer: collector for collector in collectors}):
        for index in counted(range(first_for_grids, len(batches)), "Smoothing"):
            call(model, batches[index])
        for collector in collectors:
            collector.start_measuring()
        for inputs in islice(batches, held_out):
            call(model, inputs)
    for collector in collectors:
        collector.set_factors()
