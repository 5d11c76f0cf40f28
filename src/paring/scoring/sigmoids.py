"""Outputs that are each a yes or no of their own, as logits or after the model's own sigmoid."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.calls import call, copy_of, evaluating
from paring.graph.inputs import Inputs
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Scorer

_NEAREST = 1e-7  # to 0 and to 1, that a probability is taken to be


def _within_unit(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether all of the model's outputs for these inputs lie from 0 to 1."""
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


def _divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Return the mean of KL(reference || logits) over all the values."""
    reference = reference.to(logits.device)
    probabilities = reference.sigmoid()
    cross_entropy = F.binary_cross_entropy_with_logits(logits, probabilities)
    return cross_entropy - F.binary_cross_entropy_with_logits(reference, probabilities)


@dataclass(frozen=True)
class SigmoidScorer(Scorer):
    """What the scorers of such outputs share."""

    metric_name: str
    probabilities: bool
    """The model ends in a sigmoid."""
    width: int = 1
    """How many outputs make up one prediction."""

    def logits(self, output: Any) -> Tensor:
        """Return the output as logits, undoing the model's own sigmoid if it has one."""
        scores = logits_of(output).float()
        return scores.logit(_NEAREST) if self.probabilities else scores

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        return _divergence(self.logits(output), self.logits(teacher))

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        ours, theirs = self.logits(output).cpu(), self.logits(reference).cpu()
        same = ((ours > 0) == (theirs > 0)).reshape(-1, self.width).all(1)
        return torch.tensor([int(same.sum()), float(_divergence(ours, theirs)) * ours.numel(), len(same)])
