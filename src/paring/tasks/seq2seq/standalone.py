"""The functions that `predict.py` gets for a model that turns one text into another.

A source is the text that the model is given. `runs` has a function for each graph, and `about` is the file's metadata.
`steps` is `about["preprocessing"]`. It has the `prefix` of each source, the most tokens that the model takes as
`longest`, and the length at which the user has chosen to cut a source as `cut_at`, which may be None.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paring.system.files import PlainData
from paring.tasks.generation.standalone import Runs, empty_tensors, greedy_texts, tidied


def translate(runs: Runs, about: PlainData, inputs: list[Any]) -> dict[str, Any]:
    """Return the `tokens` of the text for each source. `inputs` are the sources' tokens and their attention mask."""
    source_ids, mask = inputs
    longest_source = mask.sum(1).max()  # any columns beyond it are only padding
    source_ids = source_ids[:, :longest_source].copy()
    mask = mask[:, :longest_source].copy()
    # The decoder's file holds the table of embeddings. It looks the source up in a step whose other results are unused.
    count = len(source_ids)
    zeros = np.zeros(count, np.int64)  # for that step's token and its position
    blanks = [*empty_tensors(about["memory"], count, length=1), *empty_tensors(about["cache"], count, length=0)]
    embeddings = runs["decoder"]([zeros, zeros, source_ids, *blanks])["source_embeddings"]
    memory = list(runs["encoder"]([embeddings, mask]).values())
    texts = greedy_texts(runs, about, memory, about["task"]["rules"]["prompt"])
    longest = max(map(len, texts))
    return {"tokens": np.array([text + [-1] * (longest - len(text)) for text in texts])}


def within_limit(tokens: list[int], steps: PlainData) -> list[int]:
    """Return a source's tokens, cut if the user has asked for that. Refuse more than the model takes."""
    if steps["cut_at"] and len(tokens) > steps["cut_at"]:
        return [*tokens[: steps["cut_at"] - 1], tokens[-1]]  # the last token marks the end
    if len(tokens) > steps["longest"]:
        raise ValueError(
            f"a text has {len(tokens):,} tokens, and the model takes {steps['longest']:,}. Divide it, or have it cut "
            "by a run with data.max_length"
        )
    return tokens


def encode_with_tokenizers(texts: list[str], folder: Path) -> Iterator[list[int]]:
    """Yield each text's tokens."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return (tokenizer.encode(text).ids for text in texts)


def encode_with_sentencepiece(texts: list[str], folder: Path) -> Iterator[list[int]]:
    """Yield each text's tokens, as Marian's tokenizer makes them. A text may start with a language, as in >>fr<<."""
    import json
    import re

    from sentencepiece import SentencePieceProcessor

    splitter = SentencePieceProcessor(model_file=str(folder / "source.spm"))
    vocabulary = json.loads((folder / "vocab.json").read_bytes())
    for text in texts:
        if language := re.match(r">>.*?<<", text):
            pieces = [language.group(), *splitter.encode(text[language.end() :], out_type=str)]
        else:
            pieces = splitter.encode(text, out_type=str)
        yield [vocabulary.get(piece, vocabulary["<unk>"]) for piece in [*pieces, "</s>"]]


def sentencepiece_answer(sample_name: str, outputs: dict[str, Any], about: PlainData) -> PlainData:
    """Return the text that the output `tokens` of one sample spell, by Marian's vocabulary."""
    import json

    if "pieces" not in about:  # they are loaded once, and then kept there
        files = (about["file"].with_name(name) for name in ("target_vocab.json", "vocab.json"))
        vocabulary = json.loads(next(file for file in files if file.exists()).read_bytes())
        about["pieces"] = {token: piece for piece, token in vocabulary.items()}
    pieces = [about["pieces"].get(token, "<unk>") for token in outputs["tokens"][0].tolist()]
    text = "".join(piece for piece in pieces if piece not in ("<unk>", "</s>", "<pad>"))
    text = text.replace("\u2581", " ")  # that character marks the start of a word
    return {"text": tidied(text, about["preprocessing"])}


def encoded_texts(texts: list[str], about: PlainData) -> Iterator[tuple[str, list[Any]]]:
    """Yield each text, with its tokens and their attention mask."""
    steps = about["preprocessing"]
    encode = encode_with_sentencepiece if about["task"]["sentencepiece"] else encode_with_tokenizers
    prefixed = [steps["prefix"] + text for text in texts]
    for text, tokens in zip(texts, encode(prefixed, about["file"].parent), strict=True):
        source_ids = np.array([within_limit(tokens, steps)], np.int64)
        yield text, [source_ids, np.ones_like(source_ids)]


def sources(argument: str, about: PlainData) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the model's inputs for a text, or for each line of a .txt file."""
    if not argument.lower().endswith(".txt"):
        return encoded_texts([argument.strip()], about)
    lines = Path(argument).read_text(encoding="utf-8-sig").split("\n")
    return encoded_texts([line.strip() for line in lines if line.strip()], about)
