"""Scoring an exported file, and asking it for predictions."""
