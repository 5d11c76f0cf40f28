"""The table of texts that a config names, with a class or a number for each."""

from pathlib import Path
from typing import Literal

import torch

from paring.config.schema import Config, DataConfig
from paring.data.batches import Data
from paring.data.splits import shares_in
from paring.data.tables.labels import (
    are_measurements,
    found_classes,
    indices_in,
    label_key,
    numbers_of,
    require_no_heading,
    require_plain_classes,
)
from paring.data.tables.text_rows import Rows, read_rows
from paring.data.tables.texts import TextData
from paring.errors import ParingError, name_some
from paring.layers.checkpoints import InputRecord
from paring.models.heads import own_labels
from paring.plugins.registry import usual_task
from paring.plugins.task import LabelForm
from paring.sources.encoding import encoder_for


def _classes(config: Config, rows: Rows) -> list[str]:
    """Return the listed classes; or the model's own, if the labels name or number them; or else those found."""
    found = found_classes(rows.labels)
    own = own_labels(config)
    listed = config.data.classes
    if listed is not None:
        if len(listed) != len(own):
            require_no_heading(listed, set(rows.labels), str(config.data.label))
        return list(listed)
    keys = [label_key(name) for name in found]
    if set(keys) <= set(map(label_key, own)) or keys == list(map(str, range(len(own)))):
        return own
    require_plain_classes(set(rows.labels))
    trained = {label_key(rows.labels[index]) for index in rows.splits["train"]}
    if unseen := [name for name in found if label_key(name) not in trained]:
        raise ParingError(
            f"the labels {name_some(unseen)} occur in no training row, whose labels are {name_some(sorted(trained))}; "
            "correct them, or list every class in data.classes"
        )
    if len(found) < 2:
        raise ParingError(f"the column {config.data.label} has one class only: {found[0]}")
    return found


def _rows(settings: DataConfig, *, labelled: bool) -> Rows:
    if isinstance(settings.label, list):
        raise ParingError("several columns in data.label are for task=multilabel")
    return read_rows(Path(settings.root), settings.text, settings.label if labelled else None)


def _decimal_mark(settings: DataConfig, rows: Rows) -> Literal["point", "comma"] | None:
    return "point" if rows.typed else settings.decimal


def _are_values(config: Config, rows: Rows) -> bool:
    """Return whether the labels are numbers to predict, and not the names of classes."""
    if config.data.classes is not None:
        return False
    own = own_labels(config)
    if len(own) == 1:
        return True
    name_own_classes = bool(own) and indices_in(own, rows.labels) is not None
    return not name_own_classes and are_measurements(rows.labels, _decimal_mark(config.data, rows))


def form_of_table(config: Config) -> LabelForm:
    """Return the form of a table's labels. A metric that the user has chosen tells numbers from classes."""
    rows = _rows(config.data, labelled=True)
    if not rows.labels:
        return "none"
    if config.task.metric is not None:
        return "values" if config.task.metric in usual_task("values").metrics else "class"
    return "values" if _are_values(config, rows) else "class"


def load_table(config: Config, started: InputRecord | None, labels: LabelForm) -> Data:
    """Load the texts, with labels of the given form if the table has such."""
    settings = config.data
    rows = _rows(settings, labelled=labels != "none")
    classes = None if started is None else started.get("classes")
    if labels == "any" and rows.labels and settings.classes is None:
        are_values = len(classes) == 1 if classes else _are_values(config, rows)
        labels = "values" if are_values else "class"
    if not rows.labels:
        classes = classes or settings.classes or own_labels(config)
        targets = None
    elif labels == "values":
        classes = [str(settings.label)]
        targets = torch.tensor(numbers_of(rows.labels, classes[0], _decimal_mark(settings, rows)))
    else:
        classes = classes or _classes(config, rows)
        indices = indices_in(classes, rows.labels)
        if indices is None:
            strange = [name for name in found_classes(rows.labels) if label_key(name) not in map(label_key, classes)]
            raise ParingError(f"data.classes lacks {name_some(strange)}; labels name the classes, or count them from 0")
        targets = torch.tensor([indices[label] for label in rows.labels])
    encoder = encoder_for(config, rows)
    return TextData(rows, targets, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
