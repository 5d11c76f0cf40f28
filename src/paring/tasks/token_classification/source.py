"""Tagged sentences, from CoNLL files or from JSON Lines or Parquet of tokens and tags.

A CoNLL file has a line for each word, and a blank line after each sentence:

    Ada       B-PER
    Lovelace  I-PER
    wrote     O

B-PER begins a person's name, I-PER goes on with it, and O marks a word outside any name.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.config.schema import Config, DataConfig
from paring.data.batches import Data
from paring.data.splits import shares_in
from paring.data.tables.reading import SUFFIXES, Table, read_table
from paring.data.tables.text_rows import Rows, by_split, read_rows
from paring.data.tables.texts import TextData
from paring.errors import ParingError, name_some
from paring.graph.inputs import Batch
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.sources.encoding import encoder_for
from paring.system.files import read_lines
from paring.system.progress import Progress

_CONLL_SUFFIXES = (".conll", ".conll03", ".txt", ".iob", ".iob2", ".bio", ".tsv", ".train", ".testa", ".testb")
# The endings of the tables whose cells can hold lists.
_LIST_SUFFIXES = tuple(suffix for suffix in SUFFIXES if "json" in suffix or suffix == ".parquet")
_MOST_BYTES = 2**30  # the limit on the size of a CoNLL file
HEAD = "TokenClassification"  # as in the names of transformers' classes, such as BertForTokenClassification
Sentence = tuple[list[str], list[str]]
"""The words, and the tag of each."""
Lines = list[list[str]]
"""Lines of a CoNLL file, each as its cells."""
_COMMENT = re.compile(
    r"""
    \#\s*(
        id\b\s+\S                # "id 7"
      | [\w.]+(\s+id)?\s*=       # "key = value", or "newdoc id = value"
      | (newdoc|newpar)\s*$      # one of these words alone
    )
    """,
    re.VERBOSE,
)
"""Matches a comment: `# id 7`, `# key = value`, `# newdoc` or `# newpar`.

Any other line that starts with `#` holds a word, such as a hashtag or a lone `#`.
"""


def _tag_column(rows: Lines, path: Path) -> int:
    """Return the index of the column that holds the tags, counted from the end.

    It is the last column, unless that has no `O` and an earlier column holds tags such as B-PER.
    """
    last_values = {row[-1].strip().upper() for row in rows}
    # The last column is taken if it is the only one besides the words, or has the tag O, or has numbered tags.
    if max(map(len, rows)) == 2 or "O" in last_values or all(map(str.isdigit, last_values)):
        return -1
    # Go from the last column back to the second. A tag is O, or a letter for the place in a name and then its type.
    for column in range(-1, -min(map(len, rows)), -1):
        if all(re.fullmatch(r"O|[BIESLU][-_].+", row[column].strip().upper()) for row in rows):
            return column
    # These cannot be tags: `_` or `-` for an empty cell, a number, and a feature such as `SpaceAfter=No`.
    if all(re.fullmatch(r"_|-|[\d.]+|.*=.*", tag) for tag in last_values):
        raise ParingError(
            f"the last column of {path} holds {name_some(sorted(last_values))}, which are no tags, and no other "
            "column has tags such as B-PER. Keep only the words and the tags, in two columns"
        )
    return -1


def _rows_of_sentence(lines: Iterable[tuple[int, str]], path: Path) -> Lines:
    """Return the cells of each line of a sentence, given its lines with their numbers in the file.

    Comments and a row of column names before the first word are left out.
    """
    rows = []
    for number, line in lines:
        text = line.strip()
        if text and not line.startswith("-DOCSTART-"):  # that line only marks the start of a document
            rows.append((number, text.split("\t" if "\t" in text else None)))
    sentence: Lines = []
    for number, cells in rows:
        if not sentence and cells[0].startswith("#"):
            # A line with another number of cells than the sentence's last line is a comment too.
            has_other_columns = len(cells) != len(rows[-1][1])
            if has_other_columns or _COMMENT.match(" ".join(cells)):
                continue
        if len(cells) < 2:
            raise ParingError(
                f"line {number:,} of {path} has no tag: {cells[0][:60]!r}. "
                "For plain texts, give a table and data.label=null"
            )
        sentence.append(cells)
    # Drop a first row that names the columns.
    if sentence and sentence[0][0].lower() in ("token", "word") and sentence[0][-1].lower() in ("tag", "label"):
        return sentence[1:]
    return sentence


def _conll(path: Path) -> Iterator[Sentence]:
    """Yield the sentences of a CoNLL file.

    A line starts with a word, or with the word's number and then the word. A later column holds the word's tag. A blank
    line ends a sentence.
    """
    # Group the numbered lines into runs of blank ones and runs of filled ones. A blank run gives an empty sentence.
    paragraphs = groupby(enumerate(read_lines(path, _MOST_BYTES), 1), lambda line: bool(line[1].strip()))
    sentences = [_rows_of_sentence(lines, path) for _, lines in paragraphs]
    rows = list(chain(*sentences))
    if not rows:
        return
    # In a numbered file, every line has a number such as 3, 1-2 or 1.1, and then at least a word and a tag.
    is_numbered = all(len(cells) > 2 and re.fullmatch(r"\d+([-.]\d+)?", cells[0]) for cells in rows)
    tag_column = _tag_column(rows, path)
    for sentence in sentences:
        if not sentence:
            continue
        if is_numbered:  # drop the numbers, and the lines with numbers such as 1-2 and 1.1, which are not words
            sentence = [cells[1:] for cells in sentence if cells[0].isdigit()]
        yield [cells[0] for cells in sentence], [cells[tag_column].strip() for cells in sentence]


def _first_column(table: Table, names: Sequence[Any], usual_name: str, key: str) -> list[Any]:
    """Return the lists in the first of these columns that the table has.

    `names` has the user's choice first, and then the common names. If the table has none of them, the error asks for
    `usual_name`. It also points to the setting `data.KEY`, with which the user can name the column.
    """
    for name in names:
        if table.has(name):
            return table.lists(name)
    raise ParingError(f"{table.path} has no column {usual_name}, but {name_some(table.names)}; see data.{key}")


def _sentences_in_table(path: Path, settings: DataConfig) -> Iterator[Sentence]:
    """Yield the sentences of a table that has a list of tokens and a list of tags in each row."""
    table = read_table(path, wanted=["tokens"])
    word_lists = _first_column(table, [*(settings.text or ()), "tokens", "words"], usual_name="tokens", key="text")
    tag_lists = _first_column(table, [settings.label, "ner_tags", "tags", "labels"], usual_name="tags", key="label")
    for row, (words, tags) in enumerate(zip(word_lists, tag_lists, strict=False), 1):
        if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)):
            raise ParingError(f"row {row:,} of {path} needs a list of tokens, and a list with a tag for each")
        if words:
            yield list(map(str, words)), list(map(str, tags))


class TaggedTexts(TextData):
    """Texts whose target has each word's tag at the word's first token, and -1 elsewhere.

    For each text, `tags` has a pair for each word: the index of the word's first character, and the number of its tag.
    If `tags` is None, the tokenizer finds the words, and each gets the tag 0.
    """

    tags: Sequence[Sequence[tuple[int, int]]] | None = None

    def _batch(self, indices: Tensor) -> Batch:
        """Return the tokens of the texts at these indices, and their target as [batch, length]."""
        texts = self._texts_at(indices)  # each is a tuple of one text
        inputs = self.encoder(texts)
        # The texts are tokenized once more, since only the tokenizer's own result maps characters and words to tokens.
        encoded = self.encoder.tokenizer(
            [text or " " for (text,) in texts], truncation=True, max_length=self.encoder.max_length
        )
        target = torch.full_like(inputs["input_ids"], -1)
        for row, index in enumerate(indices.tolist()):
            start = int(inputs["attention_mask"][row].argmax())  # the first token after any padding on the left
            if self.tags is None:
                words = encoded.word_ids(row)  # the word of each token, or None for a special token
                for word in set(words) - {None}:
                    target[row, start + words.index(word)] = 0  # `index` finds the word's first token
            else:
                for character, tag in self.tags[index]:
                    token = encoded.char_to_token(row, character)
                    if token is not None:  # a word that was cut off has no token
                        target[row, start + token] = tag
        return inputs, target

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        # Calibration batches carry no tags: their targets are -1 at every token.
        return ((x, torch.full_like(x["input_ids"], -1)) for x, _ in super().calibration(seed, samples, views))


def _classes(
    tags: set[str], model_classes: list[str], listed: Sequence[str] | None
) -> tuple[list[str], dict[str, int]]:
    """Return the classes, and the class number of each of the data's `tags`.

    The classes are the model's if they cover all the tags. Otherwise they are those `listed` in `data.classes`, or else
    the tags themselves. Tags that are numbers are indices into `listed`.
    """
    names = {tag: tag for tag in tags}  # the class name of each tag
    if all(map(str.isdigit, tags)):
        if not listed:
            raise ParingError(
                "the tags are numbers, and data sets number them otherwise than models do. Name them in their order, "
                "as in data.classes=[O,B-PER,I-PER]"
            )
        largest = max(map(int, tags))
        if largest >= len(listed):
            raise ParingError(f"a tag is {largest}, but data.classes has {len(listed)} names, which count from 0")
        names = {tag: listed[int(tag)] for tag in tags}
    if set(map(str.upper, names.values())) <= set(map(str.upper, model_classes)):
        classes = model_classes
    elif listed:
        classes = list(listed)
    else:  # tags that differ only in case are one class
        classes = sorted({name.upper(): name for name in sorted(tags)}.values())
    places = {name.upper(): place for place, name in enumerate(classes)}
    if unknown := [name for name in names.values() if name.upper() not in places]:
        raise ParingError(f"data.classes lacks the tags {name_some(sorted(unknown))}")
    return classes, {tag: places[name.upper()] for tag, name in names.items()}


def _read(settings: DataConfig) -> tuple[Rows, list[Sentence]]:
    """Return the sentences of every split, as texts and as words with their tags."""
    rows = Rows(columns=["text"])
    sentences: list[Sentence] = []
    for split, paths in by_split(Path(settings.root), rows.notes, _CONLL_SUFFIXES + _LIST_SUFFIXES).items():
        first = len(sentences)
        for path in paths:
            sentences += _sentences_in_table(path, settings) if path.suffix.lower() in _LIST_SUFFIXES else _conll(path)
        if len(sentences) == first:
            raise ParingError(f"{paths[0]} holds no sentence")
        rows.splits[split] = list(range(first, len(sentences)))
    rows.texts = [(" ".join(words),) for words, _ in sentences]
    return rows, sentences


def _placed_tags(sentence: Sentence, numbers: Mapping[str, int]) -> list[tuple[int, int]]:
    """Return the index of each word's first character in the sentence's text, with the number of the word's tag."""
    words, tags = sentence
    starts = accumulate((len(word) + 1 for word in words), initial=0)  # a space follows each word
    return [(start, numbers[tag]) for start, tag in zip(starts, tags, strict=False)]


def load_sentences(config: Config, progress: Progress, started: InputRecord | None) -> Data:
    """Load the tagged sentences that the config names, or plain texts if `data.label` is null.

    If the run continues an earlier one, `started` is what that run recorded about its data, such as its classes.
    """
    settings = config.data
    model = config.model
    if settings.kind != "table":
        raise ParingError("task=token_classification takes its sentences from data=table")
    # A head counts only if it comes with trained weights.
    has_head = model.kind == "hf" and model.head != "new" and bool(model.pretrained or config.weights)
    model_classes = started.get("classes", []) if started else []
    if has_head and not model_classes:
        model_classes = hugging_face.label_names(model, f"For{HEAD}")
    sentences: list[Sentence] = []
    if settings.label is None:
        rows = read_rows(Path(settings.root), settings.text, label=None)
        classes = settings.classes or model_classes
        if not classes:
            raise ParingError("without labels, the model must come with its tags, or data.classes must name them")
    else:
        rows, sentences = _read(settings)
        classes, numbers = _classes({tag for _, tags in sentences for tag in tags}, model_classes, settings.classes)
    encoder = encoder_for(config, rows)  # turns texts into tokens
    if not encoder.tokenizer.is_fast:
        raise ParingError(
            "task=token_classification needs a tokenizer with a tokenizer.json, which tells each token's word"
        )
    # The None says that a text has no single label. Its words get their tags below.
    data = TaggedTexts(rows, None, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
    data.labels = "token classes"
    data.task = {"unlabelled": not sentences}
    data.model_is_trained = has_head and classes == model_classes
    if sentences:
        data.tags = [_placed_tags(sentence, numbers) for sentence in sentences]
        data.unlabelled = {}  # no split lacks labels after all
        # The fingerprint identifies the data, so it must cover the tags too.
        data.fingerprint = hashlib.sha256(json.dumps([data.fingerprint, data.tags]).encode()).hexdigest()[:20]
    return data
