"""Texts that have any number of labels."""

METRICS = ("micro_f1", "macro_f1")
