"""Checking that llama.cpp splits a text into the tokens that the model's tokenizer does."""

from itertools import chain
from pathlib import Path

from paring.errors import HopelessError, name_some, warn
from paring.targets.graphs import LanguageParts
from paring.targets.llamacpp.programs import LlamaCpp
from paring.targets.llamacpp.vocabulary import AWKWARD


def require_same_tokens(programs: LlamaCpp, file: Path, language: LanguageParts) -> None:
    """Refuse a file with which llama.cpp splits text into other tokens than the tokenizer does.

    Added tokens are those that were added to the tokenizer's learned vocabulary. A difference around them only draws a
    warning, unless they occur in the run's text. A difference in the spaces after a special token only draws a warning
    too.
    """
    tokenizer = language.tokenizer

    def agrees(text: str) -> bool:
        return bool(programs.tokens(file, text) == tokenizer(text, add_special_tokens=False)["input_ids"])

    # `AWKWARD` has a few texts that are easy to split wrongly. They are tried in one go, and singly only after a
    # failure.
    whole = "\n".join(AWKWARD)
    if not agrees(whole):
        text = next((text for text in AWKWARD if not agrees(text)), whole)
        raise HopelessError(f"llama.cpp splits text into other tokens than the model's tokenizer does, as in {text!r}")
    added = (token for token in tokenizer.added_tokens_decoder.values() if not token.special)
    # llama.cpp ignores these three options of an added token.
    suspects = [token.content for token in added if token.single_word or token.lstrip or token.rstrip]
    # Each of the first 100 is tried between spaces, and inside a word.
    if suspects and not agrees(" ".join(f"a {word} a{word}a" for word in suspects[:100])):
        message = (
            f"llama.cpp finds the added tokens {name_some(suspects)} in any text, and leaves the spaces beside them. "
            "The tokenizer does not, since they have single_word, lstrip or rstrip; add them without those"
        )
        # `windows` has the run's text for each split, as rows of tokens.
        texts = map(tokenizer.decode, chain(*language.windows.values()))
        if any(word in text for text in texts for word in suspects):
            raise HopelessError(message)
        warn(f"{message}. None of them occurs in your text")
    text = f"One{tokenizer.eos_token or ''}two {tokenizer.eos_token or ''} three"
    if not agrees(text):
        warn(f"after a special token, llama.cpp and the tokenizer treat spaces differently, as in {text!r}")
