"""Registers the task of choosing one class for each sample."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task(
        "classification",
        f"{__name__}.handler.ClassificationHandler",
        metrics=("accuracy", "top5", "f1", "balanced_accuracy"),
        labels="class",
        usual=True,  # `task=auto` chooses this task for labels of that form
    )
)
