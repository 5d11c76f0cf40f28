"""How much of the dense model's order among texts is kept."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional import spearman_corrcoef

from paring.errors import ParingError
from paring.scoring.measures import Kept
from paring.tasks.imitation.scorer import ImitationScorer

_NEIGHBOURS, _ROWS = 10, 1024
_POOL = 20_000  # the most texts among which neighbours are looked for; a larger split is dealt into several pools


def neighbours_kept(ours: Tensor, dense: Tensor) -> float:
    """Return the share of each text's ten nearest others, by the dense model's cosine, that are among our ten."""
    if (pools := -(-len(dense) // _POOL)) > 1:
        return sum(neighbours_kept(ours[start::pools], dense[start::pools]) for start in range(pools)) / pools
    if not (count := min(_NEIGHBOURS, len(dense) - 1)):
        return 1.0
    sides, kept = [F.normalize(side.float(), dim=1) for side in (ours, dense)], 0
    for rows in torch.arange(len(dense)).split(_ROWS):
        found, truth = ((side[rows] @ side.T).scatter_(1, rows[:, None], -2) for side in sides)
        # A text that ties with the dense model's tenth, as a repeated one does, is as good as that one.
        kept += int((truth.gather(1, found.topk(count).indices) >= truth.topk(count).values[:, -1:] - 1e-6).sum())
    return kept / (count * len(dense))


@dataclass(frozen=True)
class EmbeddingScorer(ImitationScorer):
    """`rank` is Spearman's correlation between a cross-encoder's scores and the dense model's."""

    most_blocks = 10

    def statistics(self, output: Any, target: Any) -> Any:
        pair = tuple(side[0].detach().cpu() for side in self._paired(output, target))
        if (pair[0].dim() != 2 or pair[0].shape[1] == 1) != (self.name == "rank"):
            raise ParingError("task.metric=rank is for one score for each sample, and the others for one embedding")
        return Kept(super().statistics(output, target), [pair] if len(target) else [])

    def scores(self, statistics: Any) -> dict[str, float]:
        found = ImitationScorer("cosine").scores(statistics.sums)
        ours, dense = (torch.cat(side) for side in zip(*statistics.pairs, strict=True))
        if self.name == "rank":
            del found["cosine"]
            same = ours.equal(dense) or len(dense) < 2
            return found | {"rank": 1.0 if same else float(spearman_corrcoef(ours.flatten(), dense.flatten()))}
        return found | ({"neighbours": neighbours_kept(ours, dense)} if self.name == "neighbours" else {})
