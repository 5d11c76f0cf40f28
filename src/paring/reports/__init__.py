"""What the user sees of a run: the terminal, the page and W&B."""
