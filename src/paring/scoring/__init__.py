"""Losses, metrics and paired comparisons, as training, scans and the measurement of a file share them."""
