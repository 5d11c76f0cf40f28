"""`start=`: the choices that a run takes over from the finished run that it compresses further."""

from collections.abc import Collection
from dataclasses import MISSING
from pathlib import Path

from paring.config.defaults import defaults_of
from paring.config.nested import value_at
from paring.config.schema import PluginConfig
from paring.config.words import TypedKeys
from paring.errors import ParingError
from paring.reports.terminal import say
from paring.run.storage.commands import paths_to_repeat
from paring.run.storage.folder import RunFolder
from paring.system.files import PlainData

_USUAL_CHOICES = {"model": "small_cnn", "data": "fashion_mini", "task": "auto", "quant": "none", "fold": "auto"}


def require_supplied(missing: Collection[str]) -> None:
    """Refuse to go on without these overrides, which name code or credentials."""
    if missing:
        words = " ".join(missing)
        raise ParingError(f"a stored run never supplies code to import, or credentials. If you trust it, add: {words}")


def _changed_keys(group: str, section: PlainData, typed: TypedKeys) -> PlainData:
    """Return the keys of a group's usual option that the user has set."""
    defaults = defaults_of(f"{group}/{_USUAL_CHOICES[group]}")
    return {
        key: value for key, value in section.items() if value != defaults.get(key, MISSING) or f"{group}.{key}" in typed
    }


def inherit(values: PlainData, typed: TypedKeys, choices: PlainData, *, quiet: bool) -> set[str]:
    """Give `values` the model, data, task and quantization of the run in `start`, unless the user has chosen them.

    `choices` gets that run's options of those groups. Returns the keys that were taken over.
    """
    if not isinstance(values.get("start"), str):
        return set()
    start = Path(values["start"]).expanduser()
    earlier = RunFolder(start).record() or RunFolder(start.parent.parent).record()  # it may be a checkpoint
    if earlier is None:
        return set()
    if earlier.choices.get("task") == "auto":  # which other data may resolve otherwise
        earlier.config.task = PluginConfig(kind="auto", metric=earlier.config.task.metric)
    taken = [group for group, usual in _USUAL_CHOICES.items() if group not in typed and choices.get(group) == usual]
    for group in taken:
        own = _changed_keys(group, values[group], typed)
        repeats = paths_to_repeat({group: earlier.config[group]})
        require_supplied([word for path, word in repeats.items() if value_at(own, path[1:]) in (None, False)])
        values[group] = earlier.config[group] | own
        choices[group] = earlier.choices.get(group)
    kinds = [f"{group}={values[group]['kind']}" for group in taken]
    kinds = [kind for kind in kinds if kind != "task=auto"]
    if kinds and not quiet:
        say(f"From {start}, unless you choose them on the command line: {' '.join(kinds)}")
    return {f"{group}.{key}" for group in taken for key in values[group]}
