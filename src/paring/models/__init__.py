"""Ordinary networks and their weight files. Nothing here knows of compression."""
