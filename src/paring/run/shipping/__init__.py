"""Writing the files of a run, measuring them and reporting the result."""
