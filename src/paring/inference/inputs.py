"""The images, texts or arrays that `paring predict` reads for an exported file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from paring.data.images.folder_images import batches_of, chunks
from paring.data.images.folders import images_in
from paring.data.tables.reading import SUFFIXES, read_table
from paring.data.tables.tokens import Text
from paring.errors import ParingError, name_some
from paring.graph.trees import in_float32
from paring.inference.file import ShippedFile
from paring.system.files import read_lines

NamedBatches = Iterator[tuple[list[str], Any]]
"""Batches, each as the names of its samples and the model's inputs for those samples."""
BATCH_SIZE = 16
READERS = 2  # threads that decode images
_READABLE = (*SUFFIXES, ".txt")  # the endings of the files from which Paring can read texts
# The endings of all files that may hold texts. Paring cannot read spreadsheets or archives. They are listed so that
# such a file in a folder raises an error, rather than being skipped in silence.
_MAY_HOLD_TEXTS = (*_READABLE, ".xlsx", ".xls", ".ods", ".gz", ".zip")


def texts_in(argument: str, columns: Sequence[str]) -> list[Text]:
    """Return the texts that one argument of the command line stands for.

    The argument is a folder of files, a table, a .txt file with a text on each line, or the text itself. A sample has
    one text for each of the `columns`. Outside a table, a tab separates the two texts of a pair.
    """
    suffix = os.path.splitext(argument)[1].lower()
    if os.path.isdir(argument):
        # The glob skips hidden files and editors' temporary files, whose names begin with "." or "~".
        files = sorted(p for p in Path(argument).rglob("[!.~]*") if p.is_file() and p.suffix.lower() in _MAY_HOLD_TEXTS)
        if not files:
            raise ParingError(f"{argument} is a folder with no file of texts; those end in {name_some(_READABLE, 9)}")
        return [text for path in files for text in texts_in(str(path), columns)]
    if not os.path.isfile(argument):
        # The argument is then the text itself, unless it looks like a mistyped path: its folder exists, or it is one
        # word with an ending such as ".csv". `rstrip` keeps the root "/" from counting as such a folder.
        has_folder = os.path.isdir(os.path.dirname(argument).rstrip("/"))
        if has_folder or (suffix in _MAY_HOLD_TEXTS and " " not in argument):
            raise ParingError(f"{argument} looks like a file, but there is none")
        lines = [argument]
    elif suffix == ".txt":
        lines = list(filter(str.strip, read_lines(Path(argument))))  # without the blank lines
    elif suffix in SUFFIXES:
        table = read_table(Path(argument), columns, blank_cells=True)
        # "data.text" is the setting that the error names if the table lacks a column.
        by_column = [map(str.strip, table.column(name, "data.text")) for name in columns]
        return list(zip(*by_column, strict=True))
    else:
        raise ParingError(f"{argument} is a file that Paring cannot read texts from; save it as CSV, or as .txt")
    texts = [tuple(map(str.strip, line.split("\t", len(columns) - 1))) for line in lines]
    if any(len(text) != len(columns) for text in texts):
        raise ParingError(
            f"this model takes pairs: part the two texts with a tab, or give a table of {name_some(columns)}"
        )
    return texts


def _array_inputs(paths: Sequence[str]) -> NamedBatches:
    """Yield the one prepared sample in each file: an .npy, or an .npz with an array for each input."""
    for path in paths:
        try:
            loaded = np.load(path)
            sample = dict(loaded) if isinstance(loaded, Mapping) else loaded
            inputs = default_collate([sample])  # as tensors, with a batch axis
        except (OSError, ValueError, EOFError, TypeError) as error:
            raise ParingError(
                f"cannot read {path} as a NumPy array. This file does not say how to prepare an image or a text, as "
                "none from data=custom can, so give each sample as the model takes it, in an .npy or .npz file"
            ) from error
        yield [path], in_float32(inputs)


def inputs_for(file: ShippedFile, arguments: Sequence[str], size: int) -> NamedBatches:
    """Return batches of up to `size` samples, with their names, for the `arguments` on the command line."""
    if file.preprocessing is not None:  # the model takes images
        paths = [path for argument in arguments for path in images_in(argument)]
        return batches_of(paths, file.preprocessing, file.problems, size=size, workers=READERS)
    encoder = file.encoder  # turns texts into tokens, if the model takes texts
    if encoder is None:
        return _array_inputs(arguments)
    texts = [text for argument in arguments for text in texts_in(argument, encoder.columns)]
    # A sample's name is its text, with a tab between the two texts of a pair.
    return ((["\t".join(text) for text in batch], encoder(batch)) for batch in chunks(texts, size))
