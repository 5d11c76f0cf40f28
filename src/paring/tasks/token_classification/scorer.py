"""Entity F1: an entity counts only if its type and both its ends are right."""

from typing import Any

import torch
from torch import Tensor

from paring.records.summaries import Figures
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import logits_of, require_logits
from paring.scoring.scorer import Scorer
from paring.tasks.token_classification.standalone import entities


class TagScorer(ClassScorer):
    """Scores by entity F1. A target is [batch, length], with a word's tag at its first token and -1 elsewhere."""

    metric_name = "entity_f1"
    likely_causes = ("the tags are numbered otherwise than in training (data.classes sets their order)",)
    # `skill` is a score that is 0 for guessing. `ClassScorer` uses Cohen's kappa for that, but entity F1 is such a
    # score already, so this goes back to the base class's method, which returns the metric itself.
    skill = Scorer.skill

    def require_fit(self, output: Any) -> None:
        require_logits(output, "batch", "length", len(self.classes))

    def _entities(self, tags: Tensor, target: Tensor) -> set[tuple[int, object]]:
        """Return each entity that `tags` mark, with its row in the batch. Positions whose target is -1 are skipped."""
        return {
            (row, entity)
            for row, (row_tags, is_word) in enumerate(zip(tags.cpu(), target.cpu() >= 0, strict=True))
            # An entity is (type, first word, last word).
            for entity in entities([self.classes[tag] for tag in row_tags[is_word].tolist()])
        }

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return a batch's sums: the three of `ClassScorer`, and then the numerator and the denominator of F1."""
        found = self._entities(logits_of(output).argmax(2), target)
        true = self._entities(target, target)
        sums = super().statistics(output, target)
        return torch.cat([sums, sums.new_tensor([2 * len(found & true), len(found) + len(true)])])

    def scores(self, statistics: Tensor) -> Figures:
        numerator, denominator = statistics[3:].tolist()  # these are totals over all batches
        return {"entity_f1": numerator / denominator if denominator else 1.0, **super().scores(statistics[:3])}
