"""Comparing numbers with those of a reference."""

import torch
from torch import Tensor

_CLOSE = 0.05  # of the reference's spread


def closeness(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return how many numbers are close to the reference's, the squared distance, and the count.

    This is `Scorer.comparison` for outputs that are plain numbers.
    """
    ours, theirs = (side.detach().flatten().cpu().double() for side in (ours, theirs))
    spread = theirs.std(correction=0) if theirs.unique().numel() > 1 else theirs.abs().mean()
    errors = (ours - theirs).abs()
    return torch.stack([(errors <= _CLOSE * spread).sum(), errors.square().sum(), errors.new_tensor(len(errors))])
