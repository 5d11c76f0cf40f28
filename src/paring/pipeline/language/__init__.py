"""The runs of language models."""
