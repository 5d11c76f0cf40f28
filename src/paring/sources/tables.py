"""Loading the table of texts that a config names, and working out whether its labels are classes or numbers.

`Rows` holds the table's texts, their labels as strings, and the indices of the rows in each split. `own_labels` gives
the class names that the pretrained model comes with, if any. `label_key` is equal for all spellings of one label, such
as `1` and `1.0`. The form of the labels is "class", "values" for numbers to predict, or "none".
"""

from pathlib import Path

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
    refuse_doubtful_classes,
    require_no_heading,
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
    """Return the classes of a table's labels.

    They are those in `data.classes`, if it is set. Next come the model's own classes, if the labels are their names or
    their indices. Otherwise they are the distinct labels.
    """
    found = found_classes(rows.labels)
    model_classes = own_labels(config)
    listed = config.data.classes
    if listed is not None:
        # The list may start with the column's heading by mistake, unless it has one name for each of the outputs.
        if len(listed) != len(model_classes):
            require_no_heading(listed, set(rows.labels), str(config.data.label))
        return list(listed)
    keys = list(map(label_key, found))
    are_names = set(keys) <= set(map(label_key, model_classes))
    are_indices = keys == list(map(str, range(len(model_classes))))
    if are_names or are_indices:
        return model_classes
    refuse_doubtful_classes(set(rows.labels))  # such as a label that may mark a missing value
    in_train = {label_key(rows.labels[index]) for index in rows.splits["train"]}
    if unseen := [name for name in found if label_key(name) not in in_train]:
        raise ParingError(
            f"the labels {name_some(unseen)} occur in no training row, whose labels are {name_some(sorted(in_train))}; "
            "correct them, or list every class in data.classes"
        )
    if len(found) < 2:
        raise ParingError(f"the column {config.data.label} has one class only: {found[0]}")
    return found


def _rows(settings: DataConfig, *, labelled: bool) -> Rows:
    """Read the table's texts, and with `labelled` its one column of labels too."""
    if isinstance(settings.label, list):
        raise ParingError("several columns in data.label are for task=multilabel")
    return read_rows(Path(settings.root), settings.text, settings.label if labelled else None)


def _decimal_mark(settings: DataConfig, rows: Rows) -> str | None:
    """Return the labels' decimal mark. It is always a point if the files store them as numbers and not as text."""
    return "point" if rows.typed else settings.decimal


def _are_values(config: Config, rows: Rows) -> bool:
    """Return whether the labels are numbers to predict, and not the names of classes."""
    if config.data.classes is not None:
        return False
    model_classes = own_labels(config)
    if len(model_classes) == 1:  # a model with one output predicts a number
        return True
    fit_model_classes = bool(model_classes) and indices_in(model_classes, rows.labels) is not None
    return not fit_model_classes and are_measurements(rows.labels, _decimal_mark(config.data, rows))


def form_of_table(config: Config) -> LabelForm:
    """Return the form of a table's labels. If the user has chosen a metric, it decides between values and classes."""
    rows = _rows(config.data, labelled=True)
    if not rows.labels:
        return "none"
    if config.task.metric is not None:  # `usual_task` is the task that `task=auto` chooses for such labels
        return "values" if config.task.metric in usual_task("values").metrics else "class"
    return "values" if _are_values(config, rows) else "class"


def load_table(config: Config, started: InputRecord | None, labels: LabelForm) -> Data:
    """Load the texts, and their labels if the table has any.

    `labels` is the form in which the task takes them, such as "class" or "values". With "any", the form is worked out
    here. `started` is what a resumed run recorded about its data when it began, and is None for a new run.
    """
    settings = config.data
    rows = _rows(settings, labelled=labels != "none")
    classes = None if started is None else started.get("classes")
    if labels == "any" and rows.labels and settings.classes is None:
        # A run that predicts values has recorded one class only: the name of the labels' column.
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
            unknown = [name for name in found_classes(rows.labels) if label_key(name) not in map(label_key, classes)]
            raise ParingError(f"data.classes lacks {name_some(unknown)}; labels name the classes, or count them from 0")
        targets = torch.tensor([indices[label] for label in rows.labels])
    encoder = encoder_for(config, rows)  # it tokenizes and pads the texts
    # `shares_in` gives the settings by which a missing validation or test split is set aside.
    return TextData(rows, targets, classes, encoder, batch_size=settings.batch_size, **shares_in(settings))
