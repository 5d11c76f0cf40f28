"""An exported file on its own: what `paring eval`, `paring predict` and a run's `predict.py` read for it."""
