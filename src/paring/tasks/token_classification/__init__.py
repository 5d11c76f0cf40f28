"""Tagging each word of a text, as in named-entity recognition."""

TARGETS = "paring.tasks.token_classification.source.with_dense_tags"
METRICS = ("entity_f1",)
