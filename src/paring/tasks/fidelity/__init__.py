"""Registers the task for data without labels, in which the dense model's outputs are the truth."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task(
        "fidelity",
        f"{__name__}.handler.FidelityHandler",
        metrics=("signal", "top_class", "cosine"),
        labels="none",
        usual=True,  # `task=auto` chooses this task for data without labels
        imitates=True,  # the dense model's outputs take the place of the labels
        # Methods may change the sizes of layers or inputs, and may scan the whole model for sensitive layers.
        supports=("other sizes", "scan"),
    )
)
