"""Using an exported file on its own: the inputs and answers of `paring eval`, `paring predict` and `predict.py`."""
