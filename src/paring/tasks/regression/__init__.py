"""Predicting a number or a tensor."""
