"""Comparing numbers, or class scores, with those of a reference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.scoring.scorer import as_statistics

_CLOSE = 0.05  # a number is close if its error is at most this share of the reference's standard deviation


def closeness(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return how many numbers are close to the reference's, the summed squared error, and the count of numbers.

    This is `Scorer.comparison` for outputs that are plain numbers. `theirs` is the reference.
    """
    ours = ours.detach().flatten().cpu().double()
    theirs = theirs.detach().flatten().cpu().double()
    # A constant reference has no spread, so its magnitude is used instead.
    spread = theirs.std(correction=0) if theirs.unique().numel() > 1 else theirs.abs().mean()
    errors = (ours - theirs).abs()
    return as_statistics((errors <= _CLOSE * spread).sum(), errors.square().sum(), len(errors))


def agreement(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return how many predictions have the reference's top class, the summed KL(theirs || ours), and their count.

    This is `Scorer.comparison` for log probabilities along the last axis. `theirs` is the reference.
    """
    agrees = ours.argmax(-1) == theirs.argmax(-1)
    divergence = F.kl_div(ours, theirs, log_target=True, reduction="sum")
    return torch.stack([agrees.sum(), divergence, divergence.new_tensor(agrees.numel())])
