"""Choosing the task for a config or for a caller's objects, and getting that task's handler, data and scorer.

A `Task` declares a kind of problem, such as classification, and its handler has the code that loads and scores it.
Labels have a form, such as "class", "mask" or "boxes". The form "none" means no labels, and "any" accepts every form.
Each form has a "usual" task, which is chosen if nothing else decides.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from paring.config.plugins import evident_task
from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.errors import ParingError, not_among
from paring.layers.checkpoints import InputRecord
from paring.plugins.registry import TASKS, usual_task
from paring.plugins.task import Task
from paring.scoring.scorer import Scorer
from paring.sources.configured import label_form
from paring.sources.objects import Objects
from paring.system.cache import trim_cache
from paring.system.progress import Progress
from paring.system.user_code import import_callable
from paring.tasks.task import TaskHandler


def handler_of(name: str) -> TaskHandler:
    """Return a new handler for the task of this name, importing its class if need be."""
    if name not in TASKS:
        raise ParingError(f"the task {name!r} is not registered; if it is your own, name its module in `plugins`")
    task = TASKS[name]
    handler_class = import_callable(task.handler, "task") if isinstance(task.handler, str) else task.handler
    handler: TaskHandler = handler_class(task)
    return handler


def _handlers() -> Iterator[TaskHandler]:
    """Yield every task's handler. The tasks that users have registered come before the built-in ones."""
    return (handler_of(task.name) for task in sorted(TASKS.values(), key=lambda task: task.is_built_in))


def task_for(config: Config) -> Task:
    """Return the config's task.

    For `task=auto` that is the first task that recognises the model and data, or else the usual task for the form of
    the labels.
    """
    known = evident_task(config)  # None if only a look at the model and the data can tell
    if known is not None:
        return known
    for handler in _handlers():
        if handler.recognises(config):
            return handler.task
    return usual_task(label_form(config))


def task_for_objects(objects: Objects, config: Config) -> Task:
    """Return the task for what is passed to `paring.compress`.

    If the caller has passed a scorer of their own, and the data is not texts, no task is asked to recognise the
    objects.
    """
    if objects.scorer is None or objects.has_texts:
        for handler in _handlers():
            if handler.recognises_objects(objects):
                return handler.task
    return usual_task(objects.label_form(config.data))


def require_labels_for(task: Task, data: Data, config: Config) -> None:
    """Refuse data whose labels are not of the form that the task scores."""
    if task.labels != "none" and data.labels == "none":
        raise ParingError(f"task={task.name} needs labels, but the data has none; leave `task` out")
    if task.labels not in ("none", "any", data.labels):
        usual = usual_task(data.labels).name
        raise ParingError(f"task={task.name} does not go with data={config.data.kind}, which is for {usual}")


def load_data(config: Config, progress: Progress, started: InputRecord | None = None) -> Data:
    """Load the data of the config's task.

    When a run is resumed, `started` is what it recorded about its data when it began.
    """
    task = task_for(config)
    data = handler_of(task.name).load(config, progress, started)
    require_labels_for(task, data, config)
    trim_cache(Path(config.cache_dir), config.cache_mb)  # loading may have added to the cache
    return data


def settings_of(task: Task, config: Config, data: Data) -> PluginConfig:
    """Return the task's settings: those that follow from the data, overridden by those that the config sets."""
    configured = {key: value for key, value in config.task.items() if value is not None}
    # Of the data's settings, `data.task` has those that can be stored, and `data.live` those that are Python objects.
    return PluginConfig({**data.task, **data.live, **configured, "kind": task.name})


def scorer_for(settings: PluginConfig, classes: Sequence[str], label_smoothing: float = 0.0) -> Scorer:
    """Return the scorer for a task's settings. If they name no metric, the task's first metric is used."""
    handler = handler_of(settings.kind)
    metrics = handler.task.metrics
    if metrics:
        # A key that the settings lack gets the task's default.
        settings = PluginConfig({**handler.task.options.defaults(), **settings})
        name = settings.metric or metrics[0]
        if name not in metrics:
            raise ParingError(not_among(f"task.metric={name} is not a metric for {settings.kind}", name, metrics))
        settings = settings.changed(metric=name)
    return handler.scorer(settings, classes, label_smoothing)
