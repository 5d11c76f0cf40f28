"""Writing a tokenizer of transformers into a GGUF file.

The file holds the tokens and the merges, but only a name for the way in which text is split before merging. llama.cpp
has its own code for each such name, so a tokenizer that splits text in any other way is refused.
"""

import json
import re
from typing import Any

from paring.errors import ParingError
from paring.system.files import PlainData

# Parts of the regular expressions with which the known tokenizers split text. They are only compared, and never run, so
# they must be spelled exactly as in a tokenizer's file. Each whole expression matches words, digits and the rest.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"  # an ending such as 's, or a word
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # punctuation, line breaks and spaces
_REST_WITH_SLASHES = _REST.replace(r"+[\r\n]*", r"+[\r\n/]*")
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# This matches words too, but splits them where a capital follows a small letter.
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLITTINGS = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_CASED + r"\p{N}" + _REST_WITH_SLASHES,): "tekken",
    (_CASED.replace("|", _ENDING + "|") + r"\p{N}{1,3}" + _REST_WITH_SLASHES,): "gpt-4o",
}
"""llama.cpp's name for each way of splitting a text before a byte-level BPE.

A key lists the splits in their order. Each is a regular expression, "digits" for a split into single digits, or "gpt-2"
for the expression that is built into the ByteLevel step.
"""
# llama.cpp expects these tokens in the vocabulary of a model that is named "phi3".
_PHI_TOKENS = {"</s>", "<unk>", "<s>", "<|endoftext|>"}
AWKWARD = (
    "In 2024, 3.14159 x 1,000,000 = 3141590!",
    "def f(x):\n\tif x<=10:\n        return {'a_b': [x**2]}  # it's OK\n\n\n",
    "Naïve café, 你好 🙂👍🏽 done.",
    "runs  of   spaces    and one at the end ",
)
"""Texts on which llama.cpp's tokens are compared with the tokenizer's."""


def _steps(component: PlainData | None) -> list[PlainData]:
    """Return the steps of a pre-tokenizer or a normalizer, with any nested sequences flattened."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    inner = component.get("pretokenizers") or component.get("normalizers") or ()
    return [step for child in inner for step in _steps(child)]


def _splitting(spec: PlainData) -> str | None:
    """Return llama.cpp's name for how a tokenizer splits text, or None if llama.cpp has no code for that way.

    `spec` is the content of the tokenizer's `tokenizer.json`. The name for SentencePiece's way is `default`.
    """
    model = spec["model"]
    steps = _steps(spec["pre_tokenizer"])
    normalizers = {step["type"] for step in _steps(spec["normalizer"])}
    if model["type"] != "BPE" or model.get("end_of_word_suffix"):
        return None
    if model.get("byte_fallback"):  # this marks SentencePiece's kind of BPE
        at_spaces = all(step["type"] == "Metaspace" or step.get("pattern") == {"String": " "} for step in steps)
        return "default" if at_spaces and normalizers <= {"Prepend", "Replace"} else None
    # What is left must be a byte-level BPE. Its only normalizer may be Unicode's NFC.
    if normalizers - {"NFC"} or not steps:
        return None
    *earlier, last = steps
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    splits = ["digits" if step.get("individual_digits") else step.get("pattern", {}).get("Regex") for step in earlier]
    if last.get("use_regex", True):
        splits.append("gpt-2")
    return _SPLITTINGS.get(tuple(splits))


class Vocabulary:
    """Describes a tokenizer to a GGUF file. It refuses one that llama.cpp would not follow."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ParingError("a GGUF file holds its tokenizer, so target=llamacpp needs one with a tokenizer.json")
        self.tokenizer = tokenizer
        self.spec = json.loads(tokenizer.backend_tokenizer.to_str())
        self.splitting = _splitting(self.spec)
        if self.splitting is None:
            raise ParingError(
                f"target=llamacpp cannot write this {self.spec['model']['type']} tokenizer. It takes SentencePiece's "
                f"BPE, and byte-level BPE that splits text as one of these does: {', '.join(_SPLITTINGS.values())}"
            )
        self.is_sentencepiece = self.splitting == "default"
        encoded = tokenizer("a", return_special_tokens_mask=True)  # any text would do
        self.start = encoded["input_ids"][0] if encoded["special_tokens_mask"][0] else None
        """The token that the tokenizer puts before a text, if any."""

    def _tokens(self, size: int, ends: list[int]) -> tuple[list[str], list[Any]]:
        """Return the text and the `gguf.TokenType` of each of `size` tokens.

        Any tokens that the tokenizer lacks become padding. `ends` are the tokens that end a text.
        """
        from gguf import TokenType

        added = {token["id"]: token for token in self.spec["added_tokens"]}
        text_by_index = {index: text for text, index in self.tokenizer.get_vocab().items()}
        tokens, types = [], []
        for index in range(size):
            text = text_by_index.get(index, f"[PAD{index}]")
            if index in added:
                token_type = TokenType.CONTROL if added[index]["special"] or index in ends else TokenType.USER_DEFINED
                if self.is_sentencepiece:
                    text = text.replace("▁", " ")  # SentencePiece writes a space as ▁
            elif self.is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text):
                token_type = TokenType.BYTE
            else:
                token_type = TokenType.NORMAL if index in text_by_index else TokenType.UNUSED
            tokens.append(text)
            types.append(token_type)
        return tokens, types

    def describe(self, file: Any, size: int, generation: Any) -> None:
        """Add a vocabulary of `size` tokens to a `gguf.GGUFWriter`.

        The model's `generation` settings may name further tokens that end a text, besides the tokenizer's own.
        """
        tokenizer = self.tokenizer
        more_ends = getattr(generation, "eos_token_id", None)
        if not isinstance(more_ends, list):
            more_ends = [more_ends]
        # `dict.fromkeys` drops the repeats and keeps the order.
        ends = [end for end in dict.fromkeys([tokenizer.eos_token_id, *more_ends]) if end is not None and end < size]
        tokens, types = self._tokens(size, ends)
        merges = self.spec["model"]["merges"]
        # llama.cpp drops the spaces after special tokens only in a model that is named "phi3".
        strips_spaces = any(token["rstrip"] for token in self.spec["added_tokens"]) and _PHI_TOKENS.issubset(tokens)
        file.add_name("phi3" if strips_spaces else "model")
        # These are llama.cpp's names for SentencePiece's BPE and for byte-level BPE, whatever the model is.
        file.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        file.add_tokenizer_pre(self.splitting)
        file.add_token_list(tokens)
        file.add_token_types(types)
        if self.is_sentencepiece:  # it merges the pair with the highest score first, so earlier merges score higher
            # The merges are gone through backwards, so that the earliest one counts if several give the same token.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            file.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
            file.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))  # whether it puts a space first
        else:
            file.add_token_merges([" ".join(pair) for pair in merges])
        special = {
            # A file names at most three end tokens: those of a sequence, of a turn and of a message.
            **dict(zip(("eos", "eot", "eom"), ends, strict=False)),
            "bos": tokenizer.bos_token_id if self.start is None else self.start,
            "unk": tokenizer.unk_token_id,
            "pad": tokenizer.pad_token_id,
        }
        for role, index in special.items():
            if index is not None:
                getattr(file, f"add_{role}_token_id")(index)
        file.add_add_bos_token(self.start is not None)
        file.add_add_eos_token(False)
        if tokenizer.chat_template:
            file.add_chat_template(tokenizer.get_chat_template())
