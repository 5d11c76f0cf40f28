"""Greedy decoding in NumPy. `predict.py` gets a copy of these functions, and a run scores its files with them too.

`runs` has a function for each graph, which takes a list of arrays and returns the outputs by name. `about` is the
file's metadata, and `steps` is its entry "preprocessing". The "memory" is what the decoder needs of the encoder's
output, and the "cache" has the keys and values of the earlier tokens. `graphs.py` describes both, and `rules.py` the
"rules". The prompt is the tokens with which every text begins.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paring.system.files import PlainData

Runs = Mapping[str, Callable[[list[Any]], dict[str, Any]]]


def empty_tensors(shapes: PlainData, count: int, length: int) -> list[Any]:
    """Return zeros in each of these shapes, for `count` samples. `length` takes the place of a None in a shape."""
    return [np.zeros([count, *(length if n is None else n for n in shape)], np.float32) for shape in shapes.values()]


def next_token(scores: Any, text: list[int], prompt: list[int | None], rules: PlainData) -> int:
    """Return the token that follows `text`, which is the likeliest by `scores` of those that the rules allow."""
    length = len(text)
    if length < len(prompt):
        if prompt[length] is not None:
            return prompt[length]  # type: ignore[return-value]
        languages = rules["languages"]  # a None in the prompt stands for the likeliest of these tokens
        return int(languages[scores[languages].argmax()])
    if length == rules["max_length"] - 1 and rules["forced_end"] is not None:
        return int(rules["forced_end"])
    scores = scores.copy()
    if rules["repetition_penalty"] != 1:
        penalty = np.float32(rules["repetition_penalty"])
        scores[text] = np.where(scores[text] < 0, scores[text] * penalty, scores[text] / penalty)
    forbidden = list(rules["forbidden"])  # sequences of tokens, none of which may be completed
    if size := rules["no_repeat_ngram_size"]:  # the text's own n-grams must not occur again
        forbidden += [text[start : start + size] for start in range(length - size + 1)]
    for *beginning, last in forbidden:
        text_ending = text[length - len(beginning) :]
        if text_ending == beginning:
            scores[last] = -np.inf
    scores[rules["suppressed"]] = -np.inf
    if length == len(prompt):
        scores[rules["suppressed_at_first"]] = -np.inf
    if length < rules["min_length"]:
        scores[rules["ends"]] = -np.inf
    return int(scores.argmax())


def greedy_texts(runs: Runs, about: PlainData, memory: list[Any], prompt: list[int | None]) -> list[list[int]]:
    """Return the tokens of each sample's text, with the prompt and the end token. `memory` is the encoder's output."""
    rules = about["task"]["rules"]
    texts: list[Any] = [prompt[:1] for _ in memory[0]]
    unfinished = texts  # it holds the same lists, so a token that is appended here is also in `texts`
    cache = empty_tensors(about["cache"], len(texts), length=0)
    for position in range(rules["max_length"] - 1):
        tokens = np.array([text[-1] for text in unfinished], np.int64)
        # A decoder's graph that also embeds the source needs some tokens for that input, even where they are unused.
        unused_source = [tokens[:, None]] if about["embeds_source"] else []
        inputs = [tokens, np.full_like(tokens, position), *unused_source, *memory, *cache]
        logits, *outputs = runs["decoder"](inputs).values()
        cache = outputs[: len(cache)]
        for text, scores in zip(unfinished, logits, strict=True):
            text.append(next_token(scores, text, prompt, rules))
        # An end token within the prompt does not end a text.
        goes_on = [len(text) <= len(prompt) or text[-1] not in rules["ends"] for text in unfinished]
        if not any(goes_on):
            break
        if not all(goes_on):
            unfinished = [text for text, kept in zip(unfinished, goes_on, strict=True) if kept]
            memory = [tensor[goes_on] for tensor in memory]
            cache = [tensor[goes_on] for tensor in cache]
    return texts


def tidied(text: str, steps: PlainData) -> str:
    """Strip a decoded text, and take away the spaces before punctuation if the model's tokenizer does."""
    import re

    if steps["joins_punctuation"]:
        text = re.sub(r" ([.?!,]|n't|'m|'s|'ve|'re)", r"\1", text.replace(" ' ", "'"))
    return text.strip()


def text_answer(sample_name: str, outputs: dict[str, Any], about: PlainData) -> PlainData:
    """Return the text that the output `tokens` of one sample spell, by the tokenizer beside the file."""
    from tokenizers import Tokenizer

    if "tokenizer" not in about:  # it is loaded once, and then kept there
        about["tokenizer"] = Tokenizer.from_file(str(about["file"].with_name("tokenizer.json")))
    steps = about["preprocessing"]
    tokens = [token for token in outputs["tokens"][0].tolist() if 0 <= token < steps["text_tokens"]]
    return {"text": tidied(about["tokenizer"].decode(tokens, skip_special_tokens=True), steps)}
