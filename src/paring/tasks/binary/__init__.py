"""Registers the task of giving a yes or no for each sample, or for each of its pixels, with one output."""

from paring.plugins.registry import register
from paring.plugins.task import Task

# A "flag" is a label that is a yes or a no. With `usual`, `task=auto` chooses this task for such labels.
register(
    Task("binary", f"{__name__}.handler.BinaryHandler", metrics=("accuracy", "auc", "iou"), labels="flag", usual=True)
)
