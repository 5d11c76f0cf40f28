"""One folder for each task, and beside them what several share."""
