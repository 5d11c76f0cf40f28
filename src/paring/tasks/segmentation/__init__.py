"""Choosing a class for each pixel."""

METRICS = ("miou",)
