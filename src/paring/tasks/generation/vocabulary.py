"""Turning generated tokens into text with the model's own tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from paring.data.tables.tokens import vocabulary_digest
from paring.system.files import PlainData


@dataclass(eq=False)
class Vocabulary:
    """Holds a tokenizer of transformers.

    The token ids below `text_tokens` stand for text. Higher ones, such as Whisper's timestamps, are left out of a text.
    """

    tokenizer: Any
    text_tokens: int

    def text_of(self, tokens: Iterable[int]) -> str:
        """Return the text without special tokens. A token of -1 is padding."""
        kept = [token for token in tokens if 0 <= token < self.text_tokens]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True)).strip()

    def describe(self) -> PlainData:
        """Return what `predict.py` needs besides the tokenizer's files."""
        # Some tokenizers take away the space before a comma or an apostrophe, and their files do not say so.
        spaced = self.tokenizer.encode("a ,", add_special_tokens=False)
        with_spaces = self.tokenizer.decode(spaced, clean_up_tokenization_spaces=False)
        return {
            "tokenizer": vocabulary_digest(self.tokenizer),
            "text_tokens": self.text_tokens,
            "joins_punctuation": self.tokenizer.decode(spaced) != with_spaces,
        }
