"""The `paring` command line: `main` parses it, and the other modules carry out its commands."""
