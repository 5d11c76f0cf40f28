"""Fitting masks, weights and ranges to sample inputs, one layer after another."""
