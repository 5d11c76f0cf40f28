"""The stages of a run, from a model and its data to a measured file."""
