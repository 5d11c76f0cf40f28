"""What `paring eval` and `paring predict` read for an exported file: images, texts, or a DataModule's test split."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paring.data.batches import Batch
from paring.data.images.folders import held_out
from paring.data.images.preprocessing import Preprocessing
from paring.data.pairs.image_pairs import PairReader
from paring.data.pairs.masks import MaskCode
from paring.data.pairs.pair_folders import list_pairs
from paring.data.tables.labels import found_classes, indices_in, numbers_of
from paring.data.tables.reading import SUFFIXES, read_table
from paring.data.tables.text_rows import labelled_rows
from paring.data.tables.tokens import Encoder, Text
from paring.errors import ParingError, name_some
from paring.system.files import read_lines

_BATCH = 16
_UNREAD = (".xlsx", ".xls", ".ods", ".gz", ".zip")


def _chunks(items: Any, size: int = _BATCH) -> Iterator[list[Any]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def _is_meant_as_path(given: str, has_suffix: bool) -> bool:
    """Whether it lies in a folder that exists, or is one word that ends as a file of texts does."""
    return os.path.isdir(os.path.dirname(given).rstrip("/")) or (has_suffix and " " not in given)


def _texts_in(given: str, columns: Sequence[str]) -> list[Text]:
    """A table's rows, a text file's lines, those of a folder's files, or the text itself. A tab parts a pair."""
    suffix, readable = os.path.splitext(given)[1].lower(), (*SUFFIXES, ".txt")
    if os.path.isdir(given):
        kinds = (*readable, *_UNREAD)
        files = sorted(p for p in Path(given).rglob("[!.~]*") if p.is_file() and p.suffix.lower() in kinds)
        if not files:
            raise ParingError(f"{given} is a folder with no file of texts; those end in {name_some(readable, 9)}")
        return [text for path in files for text in _texts_in(str(path), columns)]
    if suffix in SUFFIXES and os.path.isfile(given):
        table = read_table(Path(given), columns, blank_cells=True)
        return list(zip(*(map(str.strip, table.column(name, "data.text")) for name in columns), strict=True))
    lines = [given]
    if suffix == ".txt" and os.path.isfile(given):
        lines = [line for line in read_lines(Path(given)) if line.strip()]
    elif os.path.isfile(given):
        raise ParingError(f"{given} is a file that Paring cannot read texts from; save it as CSV, or as .txt")
    elif _is_meant_as_path(given, suffix in (*readable, *_UNREAD)):
        raise ParingError(f"{given} looks like a file, but there is none")
    texts = [tuple(map(str.strip, line.split("\t", len(columns) - 1))) for line in lines]
    if any(len(text) != len(columns) for text in texts):
        raise ParingError(
            f"this model takes pairs: part the two texts with a tab, or give a table of {name_some(columns)}"
        )
    return texts


def text_inputs(encoder: Encoder, given: Sequence[str], size: int) -> Iterator[tuple[list[str], Any]]:
    for texts in _chunks([text for each in given for text in _texts_in(each, encoder.columns)], size):
        yield ["\t".join(text) for text in texts], encoder(texts)


def array_inputs(given: Sequence[str]) -> Iterator[tuple[list[str], Any]]:
    """One prepared sample in each file: an .npy, or an .npz with an array for each input."""
    for path in given:
        try:
            loaded = np.load(path)
            arrays = dict(loaded) if isinstance(loaded, Mapping) else {"input": loaded}
            tensors = {name: torch.as_tensor(array)[None] for name, array in arrays.items()}
        except (OSError, ValueError, EOFError, TypeError) as error:
            raise ParingError(
                f"cannot read {path} as a NumPy array. This file does not say how to prepare an image or a text, as "
                "none from data=custom can, so give each sample as the model takes it, in an .npy or .npz file"
            ) from error
        yield [path], {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}


def labelled_texts(
    encoder: Encoder, settings: Mapping[str, Any], classes: Sequence[str] | None, notes: list[str]
) -> Iterator[Batch]:
    """Without `classes`, the labels are numbers."""
    if len(columns := settings["text"] or encoder.columns) != len(encoder.columns):
        raise ParingError(f"data.text must name {len(encoder.columns)} columns, as the run's did")
    rows = labelled_rows(Path(settings["root"]), columns, settings["label"])
    notes += rows.notes
    if classes is None:
        targets = torch.tensor(
            numbers_of(rows.labels, settings["label"], "point" if rows.typed else settings["decimal"])
        )
    elif (indices := indices_in(classes, rows.labels)) is not None:
        targets = torch.tensor([indices[label] for label in rows.labels])
    else:
        raise ParingError(
            f"the labels {name_some(found_classes(rows.labels))} neither name nor number the file's classes, which are "
            f"{name_some(classes)}. Correct them, or give a name for each output in data.classes."
        )
    order = sorted(range(len(targets)), key=lambda index: sum(map(len, rows.texts[index])))
    return ((encoder([rows.texts[index] for index in part]), targets[part]) for part in _chunks(order))


def paired_images(
    preprocessing: Preprocessing, task: Mapping[str, Any], channels: int, root: Path, notes: list[str]
) -> Iterator[Batch]:
    pairs = list_pairs(root, any_split=True)
    notes += pairs.notes
    if "masks" in task:
        reader = PairReader(preprocessing, MaskCode.described(task["masks"]))
    else:
        reader = PairReader(preprocessing, None, channels, task.get("target_bits"))
    for chunk in _chunks((pairs.images[index], pairs.targets[index]) for index in held_out(pairs.splits)):
        yield reader.batch(torch.from_numpy(np.stack([reader.read(*pair) for pair in chunk])))
