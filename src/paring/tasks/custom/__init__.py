"""Registers the task that trains and scores a model with the user's own loss and metric."""

from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.options import Options, option
from paring.plugins.registry import register
from paring.plugins.task import Task


class CustomTaskOptions(Options):
    # In a config, this field has the key `_target_`.
    target: str | None = option(
        None,
        doc="A callable that gives a `paring.CustomTask`. It gets any other key, "
        "and `classes` and `num_classes` if it takes them",
    )


def _check(config: Config) -> None:
    # `model=given` means that the run was started from Python, with objects in place of import paths.
    if config.task.get("_target_") is None and config.model.kind != "given":
        raise ParingError("task=custom needs a value for task._target_")


register(
    Task(
        "custom",
        f"{__name__}.handler.CustomHandler",
        options=CustomTaskOptions,
        labels="any",  # the labels are passed on as they come
        usual=True,  # `task=auto` chooses this task for labels of that form
        check=_check,
    )
)
