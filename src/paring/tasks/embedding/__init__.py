"""Sentence embeddings and cross-encoders, which are scored against the dense model and need no labels."""

TARGETS = "paring.tasks.imitation.targets.with_dense_outputs"
METRICS = ("neighbours", "cosine", "rank")
