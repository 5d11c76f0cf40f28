"""Turning tags into entities. This code is copied into a run's `predict.py`, so it does not use torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paring.inference.file import Prediction
from paring.inference.standalone import NamedArrays
from paring.system.files import PlainData


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, first word and last word, as conlleval reads IOB, IOB2 and BIOES tags.

    The tags B-PER, I-PER, O, B-LOC give ("PER", 0, 1) and ("LOC", 3, 3). O marks a word outside any entity.
    """
    found: list[tuple[str, int, int]] = []
    open_type = None  # the type of the entity that the next word may continue
    for place, tag in enumerate(tags):
        if tag.upper() == "O":
            open_type = None
            continue
        # In a tag such as B-PER, the mark B or S or U starts an entity, and E or L or S or U ends one. A tag without a
        # mark counts as I, which continues an entity of its type.
        mark, entity_type = (tag[0].upper(), tag[2:]) if tag[1:2] in ("-", "_") else ("I", tag)
        if entity_type == open_type and mark not in "BSU":
            _, first, _ = found[-1]
            found[-1] = (entity_type, first, place)
        else:
            found.append((entity_type, place, place))
        open_type = None if mark in "ELSU" else entity_type
    return found


def answer(given: str, outputs: NamedArrays, about: PlainData) -> Prediction:
    """Return the entities of the text `given`, each with its range of characters.

    A word has the tag of its first token. `about` is the exported file's metadata, with its path under "file".
    """
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(about["file"].with_name("tokenizer.json")))
    tokenizer.no_padding()
    encoded = tokenizer.encode(given)
    scores = outputs.get("logits", next(iter(outputs.values())))[0]  # [tokens, tags], of the only sample
    words: dict[int, list[int]] = {}  # the positions of each word's tokens, by the word's number
    for token, word in enumerate(encoded.word_ids[: len(scores)]):
        if word is not None:
            words.setdefault(word, []).append(token)
    word_tokens = list(words.values())
    logits = scores[[tokens[0] for tokens in word_tokens]].astype(np.float64)
    chances = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)  # the softmax of each word's best tag
    spans = []
    for entity_type, first, last in entities([about["classes"][best] for best in logits.argmax(1)]):
        # A token's offsets are its (start, end) in characters. Take the start of the first and the end of the last.
        start = encoded.offsets[word_tokens[first][0]][0]
        end = encoded.offsets[word_tokens[last][-1]][1]
        # Leave out any space with which the first token starts.
        start = end - len(given[start:end].lstrip())
        probability = float(chances[first : last + 1].mean())
        spans.append(
            {"label": entity_type, "text": given[start:end], "start": start, "end": end, "probability": probability}
        )
    return {"spans": spans}
