"""Tables that list each row's labels in one column, or that have a column of 0 and 1 for each label."""

import ast
import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from paring.config.schema import Config, DataConfig
from paring.data.batches import Data
from paring.data.splits import shares_in
from paring.data.tables.labels import found_classes, indices_in, label_key
from paring.data.tables.reading import Table, read_table
from paring.data.tables.text_rows import Rows, by_split, text_columns
from paring.data.tables.texts import TextData
from paring.errors import ParingError, name_some
from paring.layers.checkpoints import InputRecord
from paring.models.heads import own_labels
from paring.plugins.values import listed
from paring.sources.encoding import encoder_for
from paring.system.progress import Progress

RowLabels = list[list[str]]
"""The labels of each row."""
_YES = {"1", "1.0", "1,0", "true", "yes", "x"}
_NO = {"0", "0.0", "0,0", "false", "no", ""}
_ESCAPE = r"\\(?:['\"\\]|u[0-9a-fA-F]{4})"  # a backslash before a quote, another backslash or a Unicode code
# Matches a string in single or double quotes, as Python writes the items of a list.
_QUOTED = rf"'(?:[^'\\\n]|{_ESCAPE})*+'|\"(?:[^\"\\\n]|{_ESCAPE})*+\""


def _labels_in(table: Table, label: str | list[str]) -> RowLabels:
    """Return each row's labels, from the one column that lists them, or from a column for each label."""
    if isinstance(label, list):
        columns = [[cell.strip().lower() for cell in table.column(name, "data.label")] for name in label]
        if unknown := set(chain(*columns)) - _YES - _NO:
            raise ParingError(
                f"the columns of data.label must hold 0 and 1, but {table.path} has {name_some(sorted(unknown))}"
            )
        return [
            [name for name, cell in zip(label, row, strict=True) if cell in _YES] for row in zip(*columns, strict=True)
        ]
    # A `typed` table is JSON Lines or Parquet, whose cells may be real lists. `column` reports a missing column.
    cells = table.lists(label) if table.typed and table.has(label) else table.column(label, "data.label")
    if len(cells) != table.content.num_rows:
        raise ParingError(f"some rows of {table.path} lack the key {label}; give those an empty list")
    return [_names_in(cell) for cell in cells]


def _split_list(text: str) -> list[str]:
    """Return the items of a list that is written as text, with or without brackets and quotes."""
    if text[:1] + text[-1:] not in ("[]", "()"):  # the first and the last character
        return re.split(r"[,;|]", text)
    inner = text[1:-1]
    if re.fullmatch(rf"[\s,]*(?:(?:{_QUOTED})[\s,]*)++", inner):  # only quoted strings, as in ['a', 'b'] or ['a' 'b']
        return list(map(ast.literal_eval, re.findall(_QUOTED, inner)))
    # Spaces separate numbers too, as NumPy writes them, but a name may contain spaces.
    are_numbers = re.fullmatch(r"(?:[\d.,\s]|True|False)*+", inner)
    return re.split(r"[,\s]" if are_numbers else r"[,;|]", inner)


def _names_in(cell: Any) -> list[str]:
    """Return the labels in one cell.

    The cell is a list, a dict of Label Studio's with the key `choices`, or a text that lists the labels as people,
    Python, NumPy or Label Studio write them.
    """
    text = "" if cell is None else str(cell).strip()
    if isinstance(cell, str) and text.startswith("{"):  # a dict or a set, written as text
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = ast.literal_eval(text)
            cell = value if ":" in text else sorted(value)  # a dict stays as it is, and a set becomes a list
    if isinstance(cell, dict):
        cell = cell.get("choices")
    if isinstance(cell, list):
        # True and False become "1" and "0".
        parts = [str(int(part) if isinstance(part, bool) else part) for part in cell]
    elif text.startswith("{"):
        raise ParingError(f"data.label must list each row's labels, but a cell holds {text[:60]}")
    else:
        parts = _split_list(text)
    names = (re.sub(r"^(\d+)\.0*$", r"\1", part.strip(" '\"")) for part in parts)  # 3.0 is the class 3
    return [name for name in names if name]


def _are_flags(labels: RowLabels) -> bool:
    """Return whether each row is a vector such as [0, 1, 1], with a yes or no for every class."""
    width = len(labels[0])
    values = set(map(str.lower, chain(*labels)))
    return width > 1 and set(map(len, labels)) == {width} and values <= {"0", "1", "true", "false"}


def _read(settings: DataConfig, label: str | list[str]) -> tuple[Rows, RowLabels]:
    """Return the texts of every split, and each one's labels."""
    rows = Rows(columns=list(settings.text or ()))
    labels: RowLabels = []
    label_columns = listed(label)
    for split, paths in by_split(Path(settings.root), rows.notes).items():  # each split's files
        for path in paths:
            table = read_table(path, [*rows.columns, *label_columns])
            labels += _labels_in(table, label)
            # Unless `data.text` names the columns of text, they are chosen from the first table.
            rows.columns = rows.columns or text_columns(table, label=None, others=label_columns)
            # `labels` already has this table's rows and `rows.texts` does not, so the range is those rows' indices.
            rows.splits.setdefault(split, []).extend(range(len(rows.texts), len(labels)))
            columns = [map(str.strip, table.column(name, "data.text")) for name in rows.columns]
            rows.texts += zip(*columns, strict=True)
    return rows, labels


def _default_classes(config: Config, used: list[str]) -> list[str]:
    """Return the classes for a config that lists none.

    They are the model's classes if the `used` labels are their names or their indices, or else the table's classes.
    """
    model_classes = own_labels(config)
    table_classes = found_classes(used)
    # `label_key` gives the same key to the different spellings of one label.
    are_model_names = set(map(label_key, used)) <= set(map(label_key, model_classes))
    are_model_indices = table_classes == list(map(str, range(len(model_classes))))
    if model_classes and (are_model_names or are_model_indices):
        return model_classes
    return config.data.label if isinstance(config.data.label, list) else table_classes


def load_tagged_rows(config: Config, progress: Progress, started: InputRecord | None) -> Data:
    """Load the table's texts, each with a 0 or a 1 for every class.

    `started` is what a resumed run recorded about its data when it began. For a new run it is None.
    """
    settings = config.data
    if settings.kind != "table" or not settings.label:
        raise ParingError("task=multilabel takes data=table, with its labels in data.label")
    rows, labels = _read(settings, settings.label)
    used = list(chain(*labels))
    if isinstance(settings.label, str) and _are_flags(labels):
        used = list(map(str, range(len(labels[0]))))  # each class is named by its place in the vector
        labels = [[name for name, flag in zip(used, row, strict=True) if flag.lower() in _YES] for row in labels]
    recorded_classes = started.get("classes") if started else None
    classes = recorded_classes or settings.classes or _default_classes(config, used)
    indices = indices_in(classes, used)  # each label's class index, or None if some label is no class
    if len(classes) < 2 or indices is None:
        found = name_some(found_classes(used))
        raise ParingError(f"the labels {found} must be among two or more classes; see data.classes")
    targets = torch.zeros(len(labels), len(classes))
    for row, names in enumerate(labels):
        targets[row, [indices[name] for name in names]] = 1
    encoder = encoder_for(config, rows)  # turns texts into tokens
    data = TextData(rows, targets, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
    data.labels = "flags"  # the form of the labels: a yes or a no for each class
    data.class_counts = {split: targets[members].sum(0).long().tolist() for split, members in data.splits.items()}
    return data
