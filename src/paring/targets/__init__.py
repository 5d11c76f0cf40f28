"""One folder for each runtime that a file can be made for, and the check that every file must pass."""
