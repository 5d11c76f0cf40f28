"""Choosing the clipping range of a tensor from a sample of its values."""

import torch
from torch import Tensor

from paring.errors import require_choice
from paring.quantization.grid import MIN_STEP

RANGE_METHODS = ("minmax", "percentile", "mse")


def choose_range(values: Tensor, high: int, method: str, *, percentile: float = 99.99) -> Tensor:
    """One range for each row of `values` [rows, samples], for a grid whose highest level is `high`."""
    require_choice("calibration", method, RANGE_METHODS)
    magnitude = values.detach().abs().float()
    peak = magnitude.amax(1)
    if method == "minmax":
        return peak
    if method == "percentile":
        rank = max(1, round(magnitude.shape[1] * percentile / 100))
        cut = magnitude.kthvalue(rank, dim=1).values
        return torch.where(cut > 0, cut, peak)
    candidates = peak * torch.logspace(0, -1.3, 40, device=peak.device)[:, None]
    errors = []
    for candidate in candidates:
        step = (candidate / high).clamp_min(MIN_STEP)[:, None]
        errors.append((magnitude / step).round_().clamp_(max=high).mul_(step).sub_(magnitude).square_().sum(1))
    return candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
