"""Outputs that are each a separate yes or no. They are logits, or probabilities if the model ends in a sigmoid."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.graph.calls import call, copy_of, evaluating
from paring.graph.inputs import Inputs
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Scorer

_MARGIN = 1e-7  # probabilities are clamped to at least this far from 0 and from 1, so that their logits are finite


def _outputs_lie_in_0_to_1(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether all of the model's outputs for these inputs lie from 0 to 1."""
    with evaluating(model):
        scores = logits_of(call(model, inputs))
    return not ((scores < 0) | (scores > 1)).any()


@torch.no_grad()
def gives_probabilities(model: nn.Module, inputs: Inputs) -> bool:
    """Return whether the model's outputs lie from 0 to 1 whatever its weights are, as after a sigmoid.

    With one set of weights, logits may lie in that range by chance. So copies with scaled weights are tried too.
    """
    if not _outputs_lie_in_0_to_1(model, inputs):
        return False
    for factor in (-3, 3):  # larger weights, with either sign
        changed = copy_of(model)
        for parameter in changed.parameters():
            parameter.mul_(factor)
        if not _outputs_lie_in_0_to_1(changed, inputs):
            return False
    return True


def _divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Return the mean of KL(reference || logits) over all the values."""
    reference = reference.to(logits.device)
    probabilities = reference.sigmoid()
    cross_entropy = F.binary_cross_entropy_with_logits(logits, probabilities)
    # The KL divergence is the cross-entropy less the reference's own entropy.
    return cross_entropy - F.binary_cross_entropy_with_logits(reference, probabilities)


@dataclass(frozen=True)
class SigmoidScorer(Scorer):
    """The base of the scorers whose outputs are each a yes or no."""

    metric_name: str
    probabilities: bool
    """Whether the model ends in a sigmoid, and so gives probabilities rather than logits."""
    width: int = 1
    """How many outputs make up one prediction."""

    def logits(self, output: Any) -> Tensor:
        """Return the output as logits, undoing the model's own sigmoid if it has one."""
        scores = logits_of(output).float()
        return scores.logit(_MARGIN) if self.probabilities else scores

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        """Return the loss for distillation: the mean KL divergence from the teacher's output."""
        return _divergence(self.logits(output), self.logits(teacher))

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        """Return how many predictions agree with the reference's, the summed KL divergence, and their count."""
        ours = self.logits(output).cpu()
        theirs = self.logits(reference).cpu()
        # A prediction agrees with the reference's only if all of its `width` outputs do.
        agrees = ((ours > 0) == (theirs > 0)).reshape(-1, self.width).all(1)
        return torch.tensor([int(agrees.sum()), float(_divergence(ours, theirs)) * ours.numel(), len(agrees)])
