"""A yes or no for each sample, or for each of its pixels, from a model with one output."""

TARGETS = "paring.tasks.sigmoids.with_form_of_outputs"
METRICS = ("accuracy", "auc", "iou")
