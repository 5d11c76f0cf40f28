"""Turning generated tokens into text with the model's own tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from paring.data.tables.tokens import vocabulary_digest
from paring.system.files import PlainData


@dataclass(eq=False)
class Vocabulary:
    """Holds a tokenizer of transformers. Only the tokens below `text_tokens` stand for text, and timestamps do not."""

    tokenizer: Any
    text_tokens: int

    def text_of(self, tokens: Iterable[int]) -> str:
        """Return the text without special tokens. A token of -1 is padding."""
        kept = [token for token in tokens if 0 <= token < self.text_tokens]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True)).strip()

    def describe(self) -> PlainData:
        """Return what `predict.py` needs besides the tokenizer's files."""
        # Some tokenizers take away the space before a comma or an apostrophe, which their files do not show.
        spaced = self.tokenizer.encode("a ,", add_special_tokens=False)
        joins = self.tokenizer.decode(spaced) != self.tokenizer.decode(spaced, clean_up_tokenization_spaces=False)
        return {
            "tokenizer": vocabulary_digest(self.tokenizer),
            "text_tokens": self.text_tokens,
            "joins_punctuation": joins,
        }
