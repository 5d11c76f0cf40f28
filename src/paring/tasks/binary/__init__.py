"""A yes or no for each sample, or for each of its pixels, from a model with one output."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task("binary", f"{__name__}.handler.BinaryHandler", metrics=("accuracy", "auc", "iou"), labels="flag", usual=True)
)
