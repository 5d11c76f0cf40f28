"""Reading the texts and labels in a folder of tables, such as train.csv and test.csv, and finding their splits.

A `Text` is a tuple with a string for each column of texts: one, or two for a pair of sentences.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paring.data.images.folders import split_named_within
from paring.data.splits import SPLITS, SplitIndices
from paring.data.tables.reading import SUFFIXES, Table, column_key, read_table
from paring.data.tables.tokens import Text
from paring.errors import ParingError, name_some
from paring.graph.trees import LABEL_KEYS
from paring.plugins.values import unquoted

# The names of a column that only numbers the rows. The first alternative is the empty name; the last two are pandas'.
_INDEX_COLUMN = re.compile(r"|id|idx|index|unnamed: \d+|__index_level_\d+__")
_SHARD = re.compile(r"-\d+-of-\d+.*")  # the end of a name such as train-00000-of-00003
_SPLIT_OF_SUFFIX = {".train": "train", ".testa": "val", ".testb": "test"}  # as CoNLL-2003 names its files
_NO_LABEL = {"", "-1", "?"}  # what a test table has in place of the labels that it withholds


@dataclass
class Rows:
    """The texts and the labels of all the tables together. `splits` has the indices of each split's rows."""

    texts: list[Text] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    splits: SplitIndices = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    """The names of the columns that hold the texts."""
    typed: bool = True
    """Whether every table stores its labels as numbers, and not as text."""
    notes: list[str] = field(default_factory=list)  # warnings for the user

    def add(self, split: str, texts: Iterable[Text]) -> None:
        for text in texts:
            self.splits.setdefault(split, []).append(len(self.texts))
            self.texts.append(text)


def tables_in(root: Path, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """Return the tables in the folder `root`, or `root` itself if it is a table.

    A .json file in a folder counts as a table only if its name mentions a split.
    """
    if root.is_file() and root.suffix.lower() in suffixes:
        return [root]
    if not root.is_dir():
        raise ParingError(
            f"data.root={root} is neither a folder nor a table, whose name ends in {name_some(suffixes, 12)}"
        )
    # Hidden files start with ".", and the lock files of Microsoft Office with "~$".
    found = [
        path
        for path in sorted(root.iterdir())
        if path.suffix.lower() in suffixes and not path.name.startswith((".", "~$"))
    ]
    found = [path for path in found if path.suffix.lower() != ".json" or split_named_within(path.stem)]
    if not found:
        raise ParingError(f"{root} holds no table, such as train.csv; it may also be TSV, JSON Lines or Parquet")
    return found


def by_split(root: Path, notes: list[str], suffixes: Sequence[str] = SUFFIXES) -> dict[str, list[Path]]:
    """Return the files of each split. A split may have several only if they are shards of one table.

    If there is only one table, it is the training split. Tables that belong to no split are named in `notes`.
    """
    paths = tables_in(root, suffixes)
    if len(paths) == 1:
        return {"train": paths}
    splits = defaultdict(list)
    for path in paths:
        splits[_SPLIT_OF_SUFFIX.get(path.suffix) or split_named_within(path.stem)].append(path)
    if "train" not in splits:
        raise ParingError(f"{root} has {name_some([path.name for path in paths])}, but no train table")
    if others := splits.pop(None, None):  # the key None holds the tables whose names mention no split
        notes.append(f"Tables that are no split were left out: {name_some([path.name for path in others])}.")
    for split, shards in splits.items():
        # The shards of one table have the same name, apart from their numbers.
        if len({(_SHARD.sub("", path.stem), path.suffix) for path in shards}) > 1:
            raise ParingError(f"{name_some([path.name for path in shards])} are each the {split} split; keep one")
    return {split: splits[split] for split in SPLITS if split in splits}


def text_columns(table: Table, label: str | None, others: Sequence[str] = LABEL_KEYS) -> list[str]:
    """Return the name of the one column that is neither an index nor a label, in a list. Refuse several, or none.

    `label` is the column of labels. If it is None, the columns in `others` are taken for labels, where they exist.
    """
    if label is not None:
        if not table.has(label):
            raise ParingError(
                f"data.label={label}: in {table.path}, that column is not among "
                f"{name_some([*map(repr, table.names)], 12)}. For texts without labels, set data.label=null"
            )
        others = [label]
    label_keys = set(map(column_key, others))
    names = [
        name
        for name in table.names
        if column_key(name) not in label_keys and not _INDEX_COLUMN.fullmatch(column_key(name))
    ]
    if len(names) != 1:
        raise ParingError(
            f"say which columns hold the text, as data.text=NAME or [A,B]. There are: {name_some(names, 12)}"
        )
    return names


def _add_table(rows: Rows, split: str, path: Path, label: str | None, *, free_text: bool = False) -> bool:
    """Read a table, add its rows to this split of `rows`, and return True.

    If it is a test table without labels, add nothing and return False. `label` names the column of labels, if any. The
    first table also sets `rows.columns`, unless the user has named them. With `free_text`, a label is a text whose
    quotation marks are part of it.
    """
    # The expected names of columns let `read_table` tell the header from a title above it.
    table = read_table(path, [*rows.columns, label or "text"])
    rows.columns = rows.columns or text_columns(table, label)
    # `texts` has a list of cells for each column. "data.text" is the key that an error names if a column is missing.
    texts = [list(map(str.strip, table.column(name, "data.text"))) for name in rows.columns]
    labels = []
    if label is not None:
        if table.has(label) or split != "test":  # only a test table may lack the column
            labels = [cell.strip() for cell in table.column(label, "data.label")]
            if not free_text:
                labels = list(map(unquoted, labels))
        if split == "test" and set(labels) <= _NO_LABEL:
            return False
    if "" in labels:
        first = labels.index("")
        raise ParingError(
            f"{path} has no label in {labels.count(''):,} of its rows. The first is row {first + 1} under the header: "
            f"{texts[0][first][:60]!r}"
        )
    rows.notes += table.notes
    rows.typed &= table.is_numeric(label or "")  # without a column of labels, this flag does not matter
    for name, column in zip(rows.columns, texts, strict=True):
        if not any(column):
            raise ParingError(f"the column {name} of {path} is empty; see data.text")
        if empty := column.count(""):
            rows.notes.append(f"The column {name} is empty in {empty:,} of the rows of {path.name}, which were kept.")
    rows.add(split, zip(*texts, strict=True))
    rows.labels += labels
    return True


def read_rows(root: Path, text: Sequence[str] | None, label: str | None, *, free_text: bool = False) -> Rows:
    """Read every split's tables. `text` names the columns of texts, and `label` the column of labels.

    If `text` is None, the column of texts is found automatically. If `label` is None, no labels are read. With
    `free_text`, the labels are texts, such as translations.
    """
    rows = Rows(columns=list(text or ()))
    splits = by_split(root, rows.notes)
    unlabelled_files = []
    for split, paths in splits.items():
        for path in paths:
            if not _add_table(rows, split, path, label, free_text=free_text):
                unlabelled_files.append(path.name)
    if unlabelled_files and "test" in rows.splits:
        raise ParingError(f"{name_some(unlabelled_files)} has no labels, though the rest of the test split has")
    # The test split is made later, from the validation split or else from train. Tell the user which.
    if "test" not in rows.splits and (unlabelled_files or "val" in splits):
        why = f"{name_some(unlabelled_files)} has no labels" if unlabelled_files else "There is no test table"
        instead = splits["val"][0].name if "val" in splits else "a part of train"
        rows.notes.append(f"{why}, so the test score is on {instead}.")
    return rows


def labelled_rows(root: Path, text: Sequence[str], label: str) -> Rows:
    """Read the rows to score: those of the test tables, or of the validation tables if no test row has a label.

    If no table's name mentions either split, all the tables are read.
    """
    rows = Rows(columns=list(text))
    paths = tables_in(root)
    held_out = [[path for path in paths if split_named_within(path.stem) == split] for split in ("test", "val")]
    attempts = held_out if any(held_out) else [paths]
    for candidates in attempts:
        for path in candidates:
            if not _add_table(rows, "test", path, label):
                rows.notes.append(f"{path.name} has no labels in a column {label}, and was left out.")
        if rows.labels:
            return rows
    raise ParingError(f"no table of {root} has labels in a column {label}; see data.label, or use paring predict")
