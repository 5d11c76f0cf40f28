"""Entity F1: an entity counts only if its type and both its ends are right."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.records.metrics import Metric
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import logits_of
from paring.scoring.scorer import evaluate
from paring.tasks.token_classification.standalone import entities


@dataclass(frozen=True)
class TagScorer(ClassScorer):
    """A target is [batch, length], with a word's tag at its first token and -1 elsewhere."""

    metric = Metric("entity_f1", higher_is_better=True)

    def require_fit(self, output: Any) -> None:
        if (shape := tuple(logits_of(output).shape))[2:] != (len(self.classes),):
            raise ParingError(f"the model must give logits of [batch, length, {len(self.classes)}], but gives {shape}")

    def _entities(self, tags: Tensor, target: Tensor) -> Iterator[tuple[int, object]]:
        for row, (own, words) in enumerate(zip(tags.cpu(), target.cpu() >= 0, strict=True)):
            yield from ((row, entity) for entity in entities([self.classes[tag] for tag in own[words].tolist()]))

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        found, true = (set(self._entities(tags, target)) for tags in (logits_of(output).argmax(2), target))
        sums = super().statistics(output, target)
        return torch.cat([sums, sums.new_tensor([2 * len(found & true), len(found) + len(true)])])

    def scores(self, statistics: Tensor) -> dict[str, float]:
        right, every = statistics[3:].tolist()
        return {"entity_f1": right / every if every else 1.0, **super().scores(statistics[:3])}

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
        return {}

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        return evaluate(self, outputs, targets)["entity_f1"]

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        return "", ["the tags are numbered otherwise than in training (data.classes sets their order)"]
