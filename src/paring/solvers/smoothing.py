"""SmoothQuant (Xiao et al., 2023): x W' = (x / s) (W s)', with an s that evens out the channels of x."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from paring.graph.calls import call
from paring.graph.inputs import Inputs
from paring.layers.compressed import CompressedLayer, compressed_layers

_STRENGTHS = 11
_FLOOR = 1e-3  # of the largest peak, for a channel that calibration found all but silent


class _Channels:
    """A forward hook of an input's quantizer: each channel's extremes and mean square."""

    def __init__(self) -> None:
        self.peaks: Tensor | None = None
        self.squares, self.count = torch.zeros(()), 0

    def __call__(self, module: nn.Module, args: object, x: Tensor) -> None:
        if x.numel():
            rows = x.float().flatten(0, -2) if x.dim() > 1 else x.float()[None]
            peaks = torch.stack([-rows.amin(0), rows.amax(0)]).clamp_min(0)
            self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)
            self.squares, self.count = self.squares + rows.square().sum(0), self.count + len(rows)


def best_factors(peaks: Tensor, squares: Tensor, weight: Tensor, input_levels: int, weight_levels: int) -> Tensor:
    """s = max|x|^a / max|W|^(1 - a) with the a, or s = 1, for which the two grids add the least noise to the output.

    `peaks` is [2, channels], below and above zero, and `squares` has each channel's mean square.
    """
    sides = [side.clamp_min(_FLOOR * side.max()).clamp_min(1e-20) for side in (peaks.amax(0), weight.abs().amax(0))]
    options = [
        torch.ones_like(squares),
        *(sides[0] ** a / sides[1] ** (1 - a) for a in torch.linspace(0, 1, _STRENGTHS)),
    ]
    columns = weight.square().sum(0)

    def noise(s: Tensor) -> Tensor:
        input_step, weight_steps = (peaks / s).amax(1).sum() / input_levels, (weight * s).abs().amax(1) / weight_levels
        return input_step**2 * (columns * s**2).sum() + weight_steps.square().sum() * (squares / s**2).sum()

    best = options[int(torch.stack([*map(noise, options)]).argmin())]
    return best / best.log().mean().exp()


def smooth(model: nn.Module, batches: Iterable[Inputs]) -> None:
    """Set the factors of each layer that has them. The model is in evaluation, with its quantizers bypassed."""
    seen: dict[CompressedLayer, _Channels] = {}
    hooks = []
    for layer in compressed_layers(model).values():
        if layer.smoothing is not None and layer.input_quantizer is not None:
            layer.smoothing.fill_(1)
            hooks.append(layer.input_quantizer.register_forward_hook(seen.setdefault(layer, _Channels())))
    try:
        for inputs in batches:
            call(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    for layer, found in seen.items():
        assert layer.smoothing is not None and layer.input_quantizer is not None and layer.weight_quantizer is not None
        if found.peaks is not None and found.peaks.isfinite().all():
            levels = 2**layer.input_quantizer.bits - 1, layer.weight_quantizer.bounds[1]
            weight = layer.masked_weight().float()
            layer.smoothing.copy_(best_factors(found.peaks, found.squares / found.count, weight, *levels))
