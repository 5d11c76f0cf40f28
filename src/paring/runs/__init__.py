"""A run's record, folder, process and output. Nothing here loads torch."""
