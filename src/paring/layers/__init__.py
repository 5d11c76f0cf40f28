"""Compressed layers, and the plain functions that put them into any module."""
