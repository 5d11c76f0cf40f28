"""A job's process, its signals and its child processes."""
