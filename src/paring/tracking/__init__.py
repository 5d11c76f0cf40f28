"""W&B runs and workspace, and the HTML report. Everything here takes plain data."""
