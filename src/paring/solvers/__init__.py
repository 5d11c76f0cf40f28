"""Fitting layers to sample inputs: masks, weights, ranges and channel orders."""
