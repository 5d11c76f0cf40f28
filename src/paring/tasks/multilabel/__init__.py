"""Registers the task in which a sample has any number of labels."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task(
        "multilabel",
        f"{__name__}.handler.MultilabelHandler",
        metrics=("micro_f1", "macro_f1"),
        labels="flags",  # for each label, whether the sample has it
        usual=True,  # `task=auto` chooses this task for labels of that form
    )
)
