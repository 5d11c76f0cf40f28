"""Sensitivity scans, which measure how much compression each layer can take."""
