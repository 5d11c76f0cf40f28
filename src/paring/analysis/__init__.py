"""Sensitivity, budgets and accounting. Everything here returns plain data."""
