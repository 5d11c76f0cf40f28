"""Scoring how well a model keeps the dense model's nearest neighbours, or its ranking of the texts."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import spearman_corrcoef

from paring.errors import ParingError
from paring.records.summaries import Figures
from paring.scoring.measures import KeptSamples
from paring.tasks.imitation.scorer import ImitationScorer

_NEIGHBOURS = 10
_ROWS = 1024  # how many rows of the matrix of cosines are computed at once
_BELOW_ANY_COSINE = -2  # keeps a text from being its own neighbour
_TIE = 1e-6  # two cosines tie if they differ by at most this
_POOL = 20_000  # the most texts among which neighbours are looked for; a larger split is dealt into several pools


def neighbours_kept(ours: Tensor, dense: Tensor) -> float:
    """Return the share of the texts' ten nearest neighbours by `ours` that are also among the ten by `dense`.

    Both hold an embedding for each text, and nearness is by cosine.
    """
    pools = math.ceil(len(dense) / _POOL)
    if pools > 1:
        return sum(neighbours_kept(ours[start::pools], dense[start::pools]) for start in range(pools)) / pools
    count = min(_NEIGHBOURS, len(dense) - 1)
    if not count:  # a single text has no neighbour to lose
        return 1.0
    normalised = [F.normalize(embeddings.float(), dim=1) for embeddings in (ours, dense)]
    kept = 0
    for rows in torch.arange(len(dense)).split(_ROWS):
        # Both are [rows, texts]. Each row's cosine with itself is overwritten.
        our_cosines, dense_cosines = (
            (vectors[rows] @ vectors.T).scatter_(1, rows[:, None], _BELOW_ANY_COSINE) for vectors in normalised
        )
        # A text that ties with the dense model's tenth neighbour, as a duplicate text does, counts as a neighbour too.
        tenth = dense_cosines.topk(count).values[:, -1:]
        our_neighbours = our_cosines.topk(count).indices
        kept += int((dense_cosines.gather(1, our_neighbours) >= tenth - _TIE).sum())
    return kept / (count * len(dense))


class EmbeddingScorer(ImitationScorer):
    """Scores by the `neighbours` kept, by `cosine`, or by `rank`: Spearman's correlation with the dense scores."""

    most_blocks = 10  # a drop's uncertainty is found by scoring again with each block of samples left out in turn

    def statistics(self, output: Any, target: Any) -> Any:
        """Return the sums of `ImitationScorer`, and keep both models' first output for every sample."""
        ours, dense = (tensors[0].detach().cpu() for tensors in self._paired(output, target))
        is_embedding = ours.dim() == 2 and ours.shape[1] != 1
        needs_embedding = self.metric_name != "rank"  # `rank` takes one score for each sample
        if is_embedding != needs_embedding:
            raise ParingError("task.metric=rank is for one score for each sample, and the others for one embedding")
        # `KeptSamples` holds the sums and a list of pairs. A target of length 0 marks a batch that must not be scored.
        return KeptSamples(super().statistics(output, target), [(ours, dense)] if len(target) else [])

    def scores(self, statistics: Any) -> Figures:
        """Return the scores, from the `statistics` of all batches added together."""
        # The cosine, the SNR and the loss come from the sums, whichever metric was chosen.
        scores = ImitationScorer("cosine").scores(statistics.sums)
        ours, dense = (torch.cat(batches) for batches in zip(*statistics.pairs, strict=True))
        if self.metric_name == "rank":
            del scores["cosine"]
            # The correlation may be undefined in these cases, which count as perfect.
            is_perfect = ours.equal(dense) or len(dense) < 2
            scores["rank"] = 1.0 if is_perfect else float(spearman_corrcoef(ours.flatten(), dense.flatten()))
        elif self.metric_name == "neighbours":
            scores["neighbours"] = neighbours_kept(ours, dense)
        return scores
