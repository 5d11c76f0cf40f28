"""Predicting each next token."""
