"""Compressing without labels: the dense model's outputs are the truth."""

TARGETS = "paring.tasks.fidelity.targets.DenseOutputs"
"""Gives the data its targets, from the task's settings, the data and the dense model."""
METRICS = ("signal", "top_class", "cosine")
