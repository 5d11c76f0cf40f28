"""Outputs that are each a yes or no of their own, as logits or after the model's own sigmoid."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.calls import call, copy_of, evaluating
from paring.graph.inputs import Inputs
from paring.scoring.logits import logits_of

_NEAREST = 1e-7  # to 0 and to 1, that a probability is taken to be


def _within_unit(model: nn.Module, inputs: Inputs) -> bool:
    with evaluating(model):
        scores = logits_of(call(model, inputs))
    return not ((scores < 0) | (scores > 1)).any()


@torch.no_grad()
def gives_probabilities(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether the outputs lie from 0 to 1 whatever the weights are. Logits may do so by chance, with one set."""
    if not _within_unit(model, inputs):
        return False
    for factor in (-3, 3):
        changed = copy_of(model)
        for parameter in changed.parameters():
            parameter.mul_(factor)
        if not _within_unit(changed, inputs):
            return False
    return True


def sigmoid_logits(output: Any, *, probabilities: bool) -> Tensor:
    scores = logits_of(output).float()
    return scores.logit(_NEAREST) if probabilities else scores


def sigmoid_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Return the mean of KL(reference || logits) over all the values."""
    reference = reference.to(logits.device)
    ours, least = (F.binary_cross_entropy_with_logits(side, reference.sigmoid()) for side in (logits, reference))
    return ours - least
