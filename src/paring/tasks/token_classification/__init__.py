"""Registers the task of tagging each word of a text, as in named-entity recognition."""

from paring.plugins.registry import register
from paring.plugins.task import Task

register(
    Task(
        "token_classification",
        f"{__name__}.handler.TokenClassificationHandler",
        metrics=("entity_f1",),
        labels="token classes",
        usual=True,  # `task=auto` chooses this task for labels of that form
    )
)
