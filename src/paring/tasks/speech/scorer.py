"""Scoring transcripts by their word error rate (WER), after Whisper's own normalisation of both texts.

The WER is the number of words that were substituted, deleted or inserted, divided by the number in the true texts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jiwer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from paring.records.metrics import Metric
from paring.tasks.generation.scorer import TextScorer

# These languages are written without spaces. As in Whisper's paper, each of their characters counts as a word.
_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my")


@dataclass(frozen=True)
class WerScorer(TextScorer):
    language: str = field(default="en", kw_only=True)
    metric: Metric = field(default=Metric("wer", higher_is_better=False), kw_only=True)

    @cached_property
    def normaliser(self) -> Callable[[str], str]:
        if self.language == "en":
            spellings = getattr(self.vocabulary.tokenizer, "english_spelling_normalizer", None)
            return EnglishTextNormalizer(spellings or {})  # type: ignore[no-any-return]
        return BasicTextNormalizer(split_letters=self.language in _WITHOUT_SPACES)  # type: ignore[no-any-return]

    def counts(self, texts: Sequence[str], truths: Sequence[str]) -> list[float]:
        """Return the number of errors, and the number of words in the truths."""
        if not texts:
            return [0, 0]
        words = jiwer.process_words(list(map(self.normaliser, truths)), list(map(self.normaliser, texts)))
        errors = words.substitutions + words.deletions + words.insertions
        return [errors, words.hits + words.substitutions + words.deletions]

    def score(self, counts: list[float]) -> float:
        errors, words = counts
        return errors / max(words, 1)
