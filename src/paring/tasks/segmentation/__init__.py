"""Choosing a class for each pixel."""
