"""Compressed layers, their slots, and the recipe that builds them again."""
