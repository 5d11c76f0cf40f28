"""One folder for each compression method."""
