"""The losses, metrics and paired comparisons that training, scans and the measurement of a file all use."""
