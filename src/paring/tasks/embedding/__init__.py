"""Registers the task of sentence embeddings and cross-encoders, which are scored against the dense model."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task(
        "embedding",
        f"{__name__}.handler.EmbeddingHandler",
        metrics=("neighbours", "cosine", "rank"),
        labels="none",
        imitates=True,  # the dense model's outputs take the place of labels
        supports=("other sizes", "scan"),  # methods may change the layers' sizes, and run a sensitivity scan
    )
)
