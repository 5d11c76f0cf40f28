"""Predicting each next token."""

METRICS = ("perplexity", "divergence")
