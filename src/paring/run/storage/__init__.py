"""A run's folder and its record. Nothing here loads torch."""
