"""Tagged sentences, from CoNLL files or from JSON Lines or Parquet of tokens and tags."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from pathlib import Path

import torch
from torch import Tensor

from paring.config.schema import Config, DataConfig
from paring.data.batches import Batch, Data
from paring.data.splits import shares_in
from paring.data.tables.reading import SUFFIXES, read_table
from paring.data.tables.text_rows import Rows, by_split, read_rows
from paring.data.tables.texts import TextData
from paring.errors import ParingError, name_some
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.sources.encoding import encoder_for
from paring.system.files import read_lines

_CONLL = (".conll", ".conll03", ".txt", ".iob", ".iob2", ".bio", ".tsv", ".train", ".testa", ".testb")
_LISTS = tuple(suffix for suffix in SUFFIXES if "json" in suffix or suffix == ".parquet")
HEAD = "TokenClassification"
Sentence = tuple[list[str], list[str]]


def _is_comment(line: str) -> bool:
    """A hashtag is a word too, and so is `#`, but neither is followed by `id` or by a setting."""
    return bool(re.match(r"#\s*(id\b\s+\S|[\w.]+(\s+id)?\s*=)|#\s*(newdoc|newpar)\s*$", line))


def _tag_column(rows: list[list[str]], path: Path) -> int:
    """Return the last column, unless it has no `O` and an earlier one holds tags such as B-PER."""
    last = {row[-1].strip().upper() for row in rows}
    if max(map(len, rows)) == 2 or "O" in last or all(map(str.isdigit, last)):
        return -1
    for column in range(-1, -min(map(len, rows)), -1):
        if all(re.fullmatch(r"O|[BIESLU][-_].+", row[column].strip().upper()) for row in rows):
            return column
    if all(re.fullmatch(r"_|-|[\d.]+|.*=.*", tag) for tag in last):
        raise ParingError(
            f"the last column of {path} holds {name_some(sorted(last))}, which are no tags, and no other column has "
            "tags such as B-PER. Keep only the words and the tags, in two columns"
        )
    return -1


def _conll(path: Path) -> Iterator[Sentence]:
    """A line has a word first, or its number and then the word, and later its tag. A blank line ends a sentence."""
    sentences = []
    for filled, group in groupby(enumerate(read_lines(path, 2**30), 1), lambda line: bool(line[1].strip())):
        lines = [(n, line.strip()) for n, line in group if filled and not line.startswith("-DOCSTART-")]
        rows = [(n, line.split("\t" if "\t" in line else None)) for n, line in lines]
        while rows and rows[0][1][0].startswith("#"):
            if not _is_comment(" ".join(rows[0][1])) and len(rows[0][1]) == len(rows[-1][1]):
                break
            rows.pop(0)
        if odd := [(number, cells) for number, cells in rows if len(cells) < 2]:
            raise ParingError(
                f"line {odd[0][0]:,} of {path} has no tag: {odd[0][1][0][:60]!r}. "
                "For plain texts, give a table and data.label=null"
            )
        if rows and rows[0][1][0].lower() in ("token", "word") and rows[0][1][-1].lower() in ("tag", "label"):
            rows.pop(0)
        if rows:
            sentences.append([cells for _, cells in rows])
    if not sentences:
        return
    every = [cells for sentence in sentences for cells in sentence]
    is_numbered = all(len(cells) > 2 and re.fullmatch(r"\d+([-.]\d+)?", cells[0]) for cells in every)
    word, tag = int(is_numbered), _tag_column(every, path)
    for sentence in sentences:
        rows_of_words = [cells for cells in sentence if not is_numbered or cells[0].isdigit()]
        yield [cells[word] for cells in rows_of_words], [cells[tag].strip() for cells in rows_of_words]


def _listed(path: Path, settings: DataConfig) -> Iterator[Sentence]:
    table, columns = read_table(path, ["tokens"]), []
    for key, names in {
        "text": [*(settings.text or ()), "tokens", "words"],
        "label": [settings.label, "ner_tags", "tags", "labels"],
    }.items():
        if (name := next(filter(table.has, names), None)) is None:
            raise ParingError(f"{path} has no column {names[-2]}, but {name_some(table.names)}; see data.{key}")
        columns.append(table.lists(name))
    for row, (words, tags) in enumerate(zip(*columns, strict=False), 1):
        if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)):
            raise ParingError(f"row {row:,} of {path} needs a list of tokens, and a list with a tag for each")
        if words:
            yield list(map(str, words)), list(map(str, tags))


class TaggedTexts(TextData):
    """`tags` has each text's words, as the place of their first character and their tag. Without it, all tags are 0."""

    tags: Sequence[Sequence[tuple[int, int]]] | None = None

    def _batch(self, indices: Tensor) -> Batch:
        texts = [self.texts[index] for index in indices.tolist()]
        inputs = self.encoder(texts)
        encoded = self.encoder.tokenizer(
            [text or " " for (text,) in texts], truncation=True, max_length=self.encoder.max_length
        )
        target = torch.full_like(inputs["input_ids"], -1)
        for row, index in enumerate(indices.tolist()):
            start, words = int(inputs["attention_mask"][row].argmax()), encoded.word_ids(row)
            firsts = [
                (at, 0) for at, word in enumerate(words) if word is not None and (not at or word != words[at - 1])
            ]
            if self.tags is not None:
                firsts = [(encoded.char_to_token(row, place), tag) for place, tag in self.tags[index]]
            for token, tag in (pair for pair in firsts if pair[0] is not None):
                target[row, start + token] = tag
        return inputs, target

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        return ((x, torch.full_like(x["input_ids"], -1)) for x, _ in super().calibration(seed, samples, views))


def _classes(found: set[str], own: list[str], listed: Sequence[str] | None) -> tuple[list[str], dict[str, int]]:
    """Return the classes, and the number of each tag that was found."""
    numbered = all(tag.isdigit() for tag in found)
    if numbered and not listed:
        raise ParingError(
            "the tags are numbers, and data sets number them otherwise than models do. Name them in their order, as in "
            "data.classes=[O,B-PER,I-PER]"
        )
    if numbered and listed and (most := max(map(int, found))) >= len(listed):
        raise ParingError(f"a tag is {most}, but data.classes has {len(listed)} names, which count from 0")
    names = {tag: listed[int(tag)] if numbered and listed else tag for tag in found}
    fits = set(map(str.upper, names.values())) <= set(map(str.upper, own))
    classes = own if fits else list(listed or sorted({name.upper(): name for name in sorted(found)}.values()))
    places = {name.upper(): place for place, name in enumerate(classes)}
    if strange := [name for name in names.values() if name.upper() not in places]:
        raise ParingError(f"data.classes lacks the tags {name_some(sorted(strange))}")
    return classes, {tag: places[name.upper()] for tag, name in names.items()}


def _read(settings: DataConfig) -> tuple[Rows, list[Sentence]]:
    """Return the sentences of every split, as texts and as words with their tags."""
    rows, sentences = Rows(columns=["text"]), list[Sentence]()
    for split, paths in by_split(Path(settings.root), rows.notes, (*_CONLL, *_LISTS)).items():
        first = len(sentences)
        for path in paths:
            sentences += _listed(path, settings) if path.suffix.lower() in _LISTS else _conll(path)
        if len(sentences) == first:
            raise ParingError(f"{paths[0]} holds no sentence")
        rows.splits[split] = list(range(first, len(sentences)))
    rows.texts = [(" ".join(words),) for words, _ in sentences]
    return rows, sentences


def _placed_tags(sentence: Sentence, numbers: Mapping[str, int]) -> list[tuple[int, int]]:
    """Return the place of each word's first character, with the number of its tag."""
    words, tags = sentence
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, numbers[tag]) for start, tag in zip(starts, tags, strict=False)]


def load_sentences(config: Config, started: InputRecord | None) -> Data:
    settings, model = config.data, config.model
    if settings.kind != "table":
        raise ParingError("task=token_classification takes its sentences from data=table")
    has_head = model.kind == "hf" and model.head != "new" and bool(model.pretrained or config.weights)
    own = (started and started.get("classes")) or (hugging_face.label_names(model, f"For{HEAD}") if has_head else [])
    sentences: list[Sentence] = []
    if settings.label is None:
        rows, classes = read_rows(Path(settings.root), settings.text, None), settings.classes or own
        if not classes:
            raise ParingError("without labels, the model must come with its tags, or data.classes must name them")
    else:
        rows, sentences = _read(settings)
        classes, numbers = _classes({tag for _, tags in sentences for tag in tags}, own, settings.classes)
    encoder = encoder_for(config, rows)
    if not encoder.tokenizer.is_fast:
        raise ParingError(
            "task=token_classification needs a tokenizer with a tokenizer.json, which tells each token's word"
        )
    data = TaggedTexts(rows, None, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
    data.labels, data.task = "token classes", {"unlabelled": not sentences}
    data.model_is_trained = has_head and classes == own
    if sentences:
        data.tags = [_placed_tags(sentence, numbers) for sentence in sentences]
        data.sizes, data.unlabelled = data.unlabelled, {}
        data.fingerprint = hashlib.sha256(json.dumps([data.fingerprint, data.tags]).encode()).hexdigest()[:20]
    return data
