"""The labelled samples that `paring eval` reads for an exported file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from paring.config.schema import DataConfig
from paring.data.images.folder_images import batches_of, chunks, require_readable, unreadable
from paring.data.images.folders import held_out, labelled_images, plain_name
from paring.data.images.preprocessing import Preprocessing
from paring.data.pairs.image_pairs import PairReader
from paring.data.pairs.masks import MaskCode
from paring.data.pairs.pair_folders import list_pairs
from paring.data.tables.labels import found_classes, indices_in, numbers_of
from paring.data.tables.text_rows import labelled_rows
from paring.data.tables.tokens import Encoder
from paring.errors import ParingError, name_some
from paring.graph.inputs import Batch
from paring.inference.file import ShippedFile
from paring.inference.inputs import BATCH_SIZE, READERS


def labelled_texts(file: ShippedFile, encoder: Encoder, settings: DataConfig, *, numbers: bool) -> Iterator[Batch]:
    """Return a table's batches, with the texts sorted by length.

    If `numbers` is true, the labels are values to predict. Otherwise each is the name or the index of one of the file's
    classes.
    """
    columns = settings.text or encoder.columns
    label_column = str(settings.label)
    if len(columns) != len(encoder.columns):
        raise ParingError(f"data.text must name {len(encoder.columns)} columns, as the run's did")
    rows = labelled_rows(Path(settings.root), columns, label_column)
    file.notes += rows.notes
    if numbers:
        # The last argument is the decimal mark. It is a point if the table stores numbers and not text (`rows.typed`).
        targets = torch.tensor(numbers_of(rows.labels, label_column, "point" if rows.typed else settings.decimal))
    else:
        indices = indices_in(file.classes, rows.labels)
        if indices is None:
            raise ParingError(
                f"the labels {name_some(found_classes(rows.labels))} neither name nor number the file's classes, which "
                f"are {name_some(file.classes)}. Correct them, or give a name for each output in data.classes."
            )
        targets = torch.tensor([indices[name] for name in rows.labels])
    by_length = sorted(range(len(targets)), key=lambda index: sum(map(len, rows.texts[index])))
    return (
        (encoder([rows.texts[index] for index in batch]), targets[batch]) for batch in chunks(by_length, BATCH_SIZE)
    )


def paired_images(file: ShippedFile, preprocessing: Preprocessing, root: Path) -> Iterator[Batch]:
    """Yield the batches of a folder in which each image comes with a mask or with a target image.

    If the folder has several splits, only its test split is read, or else its validation split.
    """
    pairs = list_pairs(root, any_split=True)
    file.notes += pairs.notes
    if file.task.masks is None:  # the targets are images, and the file has one class for each of their channels
        reader = PairReader(preprocessing, code=None, channels=len(file.classes), target_bits=file.task.target_bits)
    else:  # the targets are masks, and a `MaskCode` says which stored value stands for which class
        reader = PairReader(preprocessing, MaskCode.described(file.task.masks))
    for indices in chunks(held_out(pairs.splits), BATCH_SIZE):
        stored = [reader.read(pairs.images[index], pairs.targets[index]) for index in indices]
        yield reader.batch(torch.from_numpy(np.stack(stored)))


def _labels_by_name(classes: Sequence[str], images: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return the label of each image, given the `images` in each folder.

    A folder is matched to a class by its name, never by its place among the folders. The spelling may differ in case or
    in underscores, but an exact match wins.
    """
    by_name = defaultdict(list)
    by_plain_name = defaultdict(list)
    for label, name in enumerate(classes):
        by_name[name].append(label)
        by_plain_name[plain_name(name)].append(label)
    candidates = {name: by_name[name] or by_plain_name[plain_name(name)] for name in images}
    if unclear := [name for name, labels in candidates.items() if len(labels) != 1]:
        raise ParingError(
            f"the folders {name_some(unclear)} do not each name one of the file's classes, which are "
            f"{name_some(classes)}. Rename them, or give a name for each output in data.classes."
        )
    return {path: candidates[name][0] for name, paths in images.items() for path in paths}


def images_by_class(file: ShippedFile, preprocessing: Preprocessing, settings: DataConfig) -> Iterator[Batch]:
    """Yield the batches of a folder that has a folder for each class."""
    labels = _labels_by_name(file.classes, labelled_images(Path(settings.root), file.notes))
    # This reads only the files' headers. It raises if one is unreadable, unless such files are to be skipped.
    _, bad_headers = require_readable(list(labels), skip=settings.skip_unreadable)
    file.problems |= bad_headers
    # `batches_of` leaves out an image that it cannot decode, and adds it to `file.problems`.
    for paths, inputs in batches_of(list(labels), preprocessing, file.problems, size=BATCH_SIZE, workers=READERS):
        yield inputs, torch.tensor([labels[path] for path in paths])
    if len(file.problems) == len(labels):
        raise unreadable(file.problems, advice="")  # no image can be read, so the advice to skip some would not help
    if file.problems:
        if not settings.skip_unreadable:
            raise unreadable(file.problems)
        file.notes.append(f"Skipped {len(file.problems)} unreadable: {name_some(file.problems)}.")
