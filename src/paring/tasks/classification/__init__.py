"""Choosing one class for each sample."""

METRICS = ("accuracy", "top5", "f1", "balanced_accuracy")
