"""Compressing without labels: the dense model's outputs are the truth."""

TARGETS = "paring.tasks.imitation.targets.with_dense_outputs"
METRICS = ("signal", "top_class", "cosine")
