"""Choosing a class for each pixel."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(Task("segmentation", f"{__name__}.handler.SegmentationHandler", metrics=("miou",), labels="mask", usual=True))
