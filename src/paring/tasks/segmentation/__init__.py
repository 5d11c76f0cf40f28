"""Registers the task of choosing a class for each pixel."""

from paring.plugins.registry import register
from paring.plugins.task import Task

# A "mask" is a label with a class for each pixel. With `usual`, `task=auto` chooses this task for such labels.
register(Task("segmentation", f"{__name__}.handler.SegmentationHandler", metrics=("miou",), labels="mask", usual=True))
