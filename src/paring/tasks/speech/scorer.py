"""Scoring transcripts by their word error rate (WER), after Whisper's own normalisation of both texts.

The WER is the words that were substituted, deleted or inserted, over the words of the references.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jiwer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from paring.records.metrics import Metric
from paring.tasks.generation.scorer import TextScorer

_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my")  # as in Whisper's paper, each character counts as a word there


@dataclass(frozen=True)
class WerScorer(TextScorer):
    language: str = field(default="en", kw_only=True)
    metric: Metric = field(default=Metric("wer", higher_is_better=False), kw_only=True)

    @cached_property
    def normalised(self) -> Callable[[str], str]:
        if self.language == "en":
            spellings = getattr(self.vocabulary.tokenizer, "english_spelling_normalizer", None)
            return EnglishTextNormalizer(spellings or {})  # type: ignore[no-any-return]
        return BasicTextNormalizer(split_letters=self.language in _WITHOUT_SPACES)  # type: ignore[no-any-return]

    def counts(self, texts: Sequence[str], truths: Sequence[str]) -> list[float]:
        """Return the number of errors, and the number of words in the truths."""
        if not texts:
            return [0, 0]
        words = jiwer.process_words(list(map(self.normalised, truths)), list(map(self.normalised, texts)))
        errors = words.substitutions + words.deletions + words.insertions
        return [errors, words.hits + words.substitutions + words.deletions]

    def score(self, counts: list[float]) -> float:
        errors, words = counts
        return errors / max(words, 1)
