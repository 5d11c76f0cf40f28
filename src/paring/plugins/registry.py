"""The methods, tasks and targets that a config can choose. Paring's own are registered in the same way as a user's."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from paring import migrations
from paring.errors import ParingError, require_choice
from paring.plugins.method import GROUPS, Method
from paring.plugins.target import Target
from paring.plugins.task import LabelForm, Task
from paring.records.summaries import Summary

METHODS: dict[str, dict[str, Method]] = {group: {} for group in GROUPS}  # by group and kind, as in `prune=obs`
TASKS: dict[str, Task] = {}
TARGETS: dict[str, Target] = {}
PLUGINS: dict[str, Mapping[str, Method | Task]] = {**METHODS, "task": TASKS}
"""The plug-ins that have a section of the config, by their group."""


def register(plugin: Method | Task | Target) -> None:
    """Make a method, a task or a target a choice in the config.

    To have the module that calls this imported, list it under the config's key `plugins`.
    """
    # The plug-in is chosen by `key=name`. `reserved` is a name that already has a meaning there, as in `task=auto`.
    # `registered` is the dict that the plug-in goes into.
    registered: Any
    match plugin:
        case Method():
            require_choice("a method's group", plugin.group, GROUPS)
            key, name, reserved, registered = plugin.group, plugin.kind, "none", METHODS[plugin.group]
        case Task():
            key, name, reserved, registered = "task", plugin.name, "auto", TASKS
        case _:
            key, name, reserved, registered = "target", plugin.name, "", TARGETS
    # `home` is the module that defines a plug-in. A module that is run again, as a notebook's cell is, may replace
    # its own plug-in.
    if name == reserved or (name in registered and registered[name].home != plugin.home):
        raise ParingError(f"{key}={name} is taken; register it under another name")
    registered[name] = plugin


def register_folders(package: str) -> None:
    """Import each folder of a package, so that those which are plug-ins register themselves. This loads no torch."""
    for folder in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if folder.ispkg:
            importlib.import_module(f"{package}.{folder.name}")


def usual_task(labels: LabelForm) -> Task:
    """Return the task that `task=auto` chooses for labels of this form."""
    return next(task for task in TASKS.values() if task.usual and task.labels == labels)


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ParingError(f"the target {name!r} is not registered; if it is your own, name its module in `plugins`")
    return TARGETS[name]


def target_in(summary: Summary) -> Target:
    """Return the target that wrote a finished run's file. That may be the fallback of the target that was chosen."""
    file = summary.get("file", {})
    # An earlier release's summary names no target.
    target = target_named(file.get("target", migrations.FORMER_DEFAULT_TARGET))
    # `otherwise` names the fallback, which writes the file when the chosen target cannot hold the task's model.
    if target.otherwise and TARGETS[target.otherwise].file_name == file.get("name"):
        return TARGETS[target.otherwise]
    return target


def measured_in_own_runtime(summary: Summary) -> bool:
    """Return whether the run's file was measured in its target's own runtime, and not in one that stands in."""
    if summary["file"]["target"] not in TARGETS:  # a user's target, whose module a report does not import
        return True
    return summary["file"]["measured_in"] == target_in(summary).title
