"""Samples that have any number of labels."""

TARGETS = "paring.tasks.sigmoids.with_form_of_outputs"
METRICS = ("micro_f1", "macro_f1")
