"""Choosing one class for each sample."""
