"""Compressing one block of a language model."""
