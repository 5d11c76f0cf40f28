"""The task that a config, a caller's objects or an exported file is for."""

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
    kind = import_callable(task.handler, "task") if isinstance(task.handler, str) else task.handler
    handler: TaskHandler = kind(task)
    return handler


def _handlers() -> Iterator[TaskHandler]:
    """Yield every task's handler, with the user's own first."""
    return (handler_of(task.name) for task in sorted(TASKS.values(), key=lambda task: task.is_built_in))


def task_for(config: Config) -> Task:
    """Return the task that `task=auto` stands for: the one that recognises the model, or else that of the labels."""
    known = evident_task(config)
    if known is not None:
        return known
    for handler in _handlers():
        if handler.recognises(config):
            return handler.task
    return usual_task(label_form(config))


def task_for_objects(objects: Objects, config: Config) -> Task:
    """Return the task for what is passed to `paring.compress`. A caller's own scorer comes before any task's."""
    if objects.scorer is None or objects.has_texts:
        for handler in _handlers():
            if handler.recognises_objects(objects):
                return handler.task
    return usual_task(objects.label_form(config.data))


def require_labels_for(task: Task, data: Data, config: Config) -> None:
    """Refuse data whose labels are not those that the task scores."""
    if task.labels != "none" and data.labels == "none":
        raise ParingError(f"task={task.name} needs labels, but the data has none; leave `task` out")
    if task.labels not in ("none", "any", data.labels):
        usual = usual_task(data.labels).name
        raise ParingError(f"task={task.name} does not go with data={config.data.kind}, which is for {usual}")


def load_data(config: Config, progress: Progress, started: InputRecord | None = None) -> Data:
    """Load the data of the config's task. `started` is what a run that is resumed has recorded of it."""
    task = task_for(config)
    data = handler_of(task.name).load(config, progress, started)
    require_labels_for(task, data, config)
    trim_cache(Path(config.cache_dir), config.cache_mb)
    return data


def settings_of(task: Task, config: Config, data: Data) -> PluginConfig:
    """Return the config's settings of the task, completed by those that follow from the data."""
    chosen = {key: value for key, value in config.task.items() if value is not None}
    return PluginConfig({**data.task, **data.live, **chosen, "kind": task.name})


def scorer_for(settings: PluginConfig, classes: Sequence[str], label_smoothing: float = 0.0) -> Scorer:
    """Return the loss and the metric of a task's settings."""
    handler = handler_of(settings.kind)
    metrics = handler.task.metrics
    if metrics:
        settings = PluginConfig({**handler.task.options.defaults(), **settings})
        name = settings.metric or metrics[0]
        if name not in metrics:
            raise ParingError(not_among(f"task.metric={name} is not a metric for {settings.kind}", name, metrics))
        settings = settings.changed(metric=name)
    return handler.scorer(settings, classes, label_smoothing)
