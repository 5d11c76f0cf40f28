"""The data of a model that turns one text into another: read from tables, or passed to `paring.compress`.

A source is the text that the model is given, and its reference is the right result. `config` is Paring's config,
whereas `configuration` is the model's own, and `generation` is its `GenerationConfig`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from paring.config.schema import Config
from paring.data.repeats import sample_hash
from paring.data.splits import SplitIndices, shares_in
from paring.data.tables.text_rows import read_rows
from paring.errors import ParingError
from paring.graph.trees import NamedTensors
from paring.models.hugging_face import positions_in
from paring.sources.objects import Objects
from paring.tasks.generation.answering import DECODER_INPUT, padded
from paring.tasks.generation.data import SourcesAndTexts
from paring.tasks.generation.given import Sample, given_samples, references_in
from paring.tasks.generation.rules import decoding_rules
from paring.tasks.generation.vocabulary import Vocabulary
from paring.tasks.seq2seq.standalone import within_limit

_LONGEST_SOURCE = 4096  # tokens, for a model with no limit of its own; attention's memory grows with their square


@dataclass(frozen=True)
class SourceText:
    name: str  # the text without its prefix
    tokens: list[int]

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def digest(self) -> int:
        return sample_hash(ascii(self.tokens).encode())


class TextPairs(SourcesAndTexts):
    """Gives batches of source texts, each of which may have a reference."""

    def inputs_of(self, sources: Sequence[SourceText]) -> NamedTensors:
        tokens = padded([source.tokens for source in sources])
        return {"input_ids": tokens.clamp_min(0), "attention_mask": (tokens >= 0).long()}

    def calibration_group(self, source: SourceText) -> object:
        """Return the source's length, so that a calibration batch needs no padding."""
        return source.length  # a source cannot be cut to fit, since its last token has activations unlike the others'

    @cached_property
    def example(self) -> Any:
        end_token = self.task["rules"]["ends"][0]
        tokens = torch.full((2, 3), end_token)  # any tokens would do
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), DECODER_INPUT: tokens.clone()}


def _tokenized_pairs(
    texts: Sequence[str | list[int]],
    references: Sequence[str] | None,
    splits: SplitIndices,
    config: Config,
    tokenizer: Any,
    configuration: Any,
    generation: Any,
    notes: Sequence[str] = (),
) -> TextPairs:
    """Return the data of these texts. One that is a list of tokens is taken as it is, with no prefix."""
    settings = config.data
    positions = positions_in(configuration)  # the most tokens that the model takes, if it has a limit
    prefix = settings.prefix or ""
    longest = positions or _LONGEST_SOURCE
    if (settings.max_length or 0) > longest:
        raise ParingError(f"data.max_length={settings.max_length} is beyond the model's {longest} positions")
    steps = {"prefix": prefix, "longest": longest, "cut_at": settings.max_length}
    sources = []
    for text in texts:
        if isinstance(text, str):
            name, tokens = text, tokenizer(prefix + text, verbose=False)["input_ids"]
        else:
            name, tokens = tokenizer.decode(text, skip_special_tokens=True), text
        try:
            sources.append(SourceText(name, within_limit(tokens, steps)))
        except ValueError as error:
            raise ParingError(f"{error}. It starts with {name[:60]!r}") from error
    rules = decoding_rules(generation, [generation.decoder_start_token_id], positions, config.task.max_new_tokens)
    vocabulary = Vocabulary(tokenizer, text_tokens=max(len(tokenizer), configuration.vocab_size))
    shares = shares_in(settings)
    data = TextPairs(
        sources, references, splits, vocabulary, rules, batch_size=settings.batch_size, notes=notes, **shares
    )
    uses_sentencepiece = not hasattr(tokenizer, "backend_tokenizer")  # as Marian's tokenizer does
    text_columns = list(settings.get("text") or ["text"])
    data.preprocessing |= {**steps, "text": text_columns, "sentencepiece": uses_sentencepiece}
    data.task = {**data.task, "sentencepiece": uses_sentencepiece}
    return data


def read_pairs(config: Config, tokenizer: Any, configuration: Any, generation: Any) -> TextPairs:
    """Read the config's tables."""
    settings = config.data
    if settings.kind != "table" or isinstance(settings.label, list):
        raise ParingError("task=seq2seq takes data=table, with one column as data.text, and one or null as data.label")
    rows = read_rows(Path(settings.root), settings.text, settings.label, free_text=True)
    if len(rows.columns) != 1:
        raise ParingError("task=seq2seq takes one column as data.text; the reference's column is data.label")
    config = config.changed(data=settings.changed(text=rows.columns))
    texts = [text for (text,) in rows.texts]
    return _tokenized_pairs(
        texts, rows.labels or None, rows.splits, config, tokenizer, configuration, generation, rows.notes
    )


def given_pairs(objects: Objects, config: Config, tokenizer: Any) -> TextPairs:
    """Return the caller's texts, pairs of a text and its reference, or batches of `input_ids` and `labels`."""

    def samples_in(item: Any) -> Iterator[Sample]:
        if isinstance(item, str):
            yield item, None
        elif isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item):
            yield item[0], item[1]
        elif isinstance(item, Mapping) and "input_ids" in item:
            tokens = torch.atleast_2d(torch.as_tensor(item["input_ids"]))
            is_kept = tokens != tokenizer.pad_token_id  # the padding is dropped
            if "attention_mask" in item:
                is_kept = torch.atleast_2d(torch.as_tensor(item["attention_mask"])).bool()
            references = references_in(item, tokenizer, len(tokens))
            for row, kept, reference in zip(tokens, is_kept, references, strict=True):
                yield row[kept].tolist(), reference
        else:
            raise ParingError(
                "task=seq2seq takes texts, pairs of a text and its reference, or batches with input_ids and perhaps "
                f"labels, but got a {type(item).__name__}"
            )

    model = objects.model
    texts, all_references, splits = given_samples(objects, samples_in)
    return _tokenized_pairs(texts, all_references, splits, config, tokenizer, model.config, model.generation_config)
