"""Compressing without labels: the dense model's outputs are the truth."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task(
        "fidelity",
        f"{__name__}.handler.FidelityHandler",
        metrics=("signal", "top_class", "cosine"),
        labels="none",
        usual=True,
        imitates=True,
        supports=("other sizes", "scan"),
    )
)
