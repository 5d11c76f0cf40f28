"""Compressing a language model one block at a time."""
