"""Scoring the texts that a model generates, and training it by teacher forcing.

An output has one of two forms. The files give {"tokens": ...}, which are generated, and are scored against the target's
`truth`. That is a sample's reference text, or the dense model's text if the data has no references.

The model's forward pass gives logits. Their likeliest tokens are scored against the target's `next_tokens`, which are
the dense model's. So during training, the metric says how closely the model follows the dense one.
"""

import difflib
import heapq
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from paring.graph.trees import Targets
from paring.records.summaries import Answer, Figures
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import require_logits
from paring.scoring.scorer import ByClass, Outputs, SplitTargets, as_statistics, evaluate, mean_loss
from paring.tasks.generation.data import as_texts
from paring.tasks.generation.vocabulary import Vocabulary

_SHOWN_SAMPLES = 10


def _is_generated(output: Any) -> bool:
    return isinstance(output, Mapping)


def changed_share(text: str, dense_text: str) -> float:
    """Return the share of the two texts' words that they do not have in common, in the same order."""
    return 1 - difflib.SequenceMatcher(a=text.split(), b=dense_text.split(), autojunk=False).ratio()


@dataclass(frozen=True)
class TextScorer(ClassScorer):
    """Trains on the cross-entropy of each next token. A subclass has the metric that compares two texts."""

    vocabulary: Vocabulary = field(kw_only=True)
    has_references: bool = field(default=True, kw_only=True)

    @abstractmethod
    def counts(self, texts: Sequence[str], truths: Sequence[str]) -> list[float]:
        """Return the sums over these texts from which `score` is computed. There may be no texts."""

    @abstractmethod
    def score(self, counts: list[float]) -> float:
        """Return the metric, as a share."""

    def require_fit(self, output: Any) -> None:
        require_logits(output, "batch", "length", "tokens")

    def _texts(self, tokens: Tensor) -> list[str]:
        return list(map(self.vocabulary.text_of, tokens.tolist()))

    def loss(self, output: Any, target: Any) -> Tensor:
        return super().loss(output, target.value["next_tokens"])

    def statistics(self, output: Any, target: Any) -> Tensor:
        """Return the summed loss, the number of samples or words that were scored, and the metric's `counts`.

        Generated texts have no loss. They are counted in words, since a word is the least by which two texts differ.
        """
        if not len(target):  # a batch that another process of a distributed run scores
            return as_statistics(0, 0, *self.counts([], []))
        if _is_generated(output):
            truths = as_texts(target.value["truth"])
            words = sum(max(len(truth.split()), 1) for truth in truths)
            return as_statistics(0, words, *self.counts(self._texts(output["tokens"]), truths))
        next_tokens = target.value["next_tokens"].to(output.device)
        likeliest = output.argmax(2).masked_fill(next_tokens < 0, -1)
        counts = self.counts(self._texts(likeliest), self._texts(next_tokens))
        return as_statistics(float(self.loss(output, target)) * len(target), len(target), *counts)

    def scores(self, statistics: Tensor) -> Figures:
        _loss, _scored, *counts = statistics.tolist()
        return {**mean_loss(statistics), self.metric.name: self.score(counts)}

    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        """Return how many texts equal the reference model's, the summed share of changed words, and the texts' count.

        Logits are compared token by token instead, by their KL divergence.
        """
        if not _is_generated(output):
            return super().comparison(output, reference, target.value["next_tokens"])
        pairs = list(zip(self._texts(output["tokens"]), self._texts(reference["tokens"]), strict=True))
        same = sum(text == dense_text for text, dense_text in pairs)
        return as_statistics(same, sum(changed_share(*pair) for pair in pairs), len(pairs))

    def class_scores(self, outputs: Outputs, targets: Sequence[Any]) -> ByClass:
        return {}

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return the metric on a scale on which a useless model gets 0, and a perfect one 1."""
        score = evaluate(self, outputs, targets)[self.metric.name]
        return score if self.metric.higher_is_better else max(1 - score, 0)

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Any]) -> tuple[str, list[str]]:
        return "", []  # those that `ClassScorer` looks for are mistakes in the classes

    def _all_examples(self, targets: Sequence[Targets], dense_outputs: Outputs, outputs: Outputs) -> Iterator[Answer]:
        for target, dense_output, output in zip(targets, dense_outputs, outputs, strict=True):
            names = as_texts(target.value["name"])
            truths = as_texts(target.value["truth"])
            dense_texts = self._texts(dense_output["tokens"])
            texts = self._texts(output["tokens"])
            for name, dense_text, text, truth in zip(names, dense_texts, texts, truths, strict=True):
                answer = Answer(prompt=name, dense=dense_text, exported=text)
                if self.has_references:
                    answer["reference"] = truth
                yield answer

    def examples(self, targets: Sequence[Targets], dense_outputs: Outputs, outputs: Outputs) -> list[Answer]:
        """Return the samples whose text has changed most from the dense model's."""
        answers = self._all_examples(targets, dense_outputs, outputs)
        changed = (one for one in answers if one["exported"] != one["dense"])
        return heapq.nlargest(_SHOWN_SAMPLES, changed, key=lambda one: changed_share(one["exported"], one["dense"]))
