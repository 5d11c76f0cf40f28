"""Texts and labels in tables."""
