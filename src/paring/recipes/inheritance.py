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

# The groups that can be inherited, each with the option that it has when the user chooses none.
_USUAL_CHOICES = {"model": "small_cnn", "data": "fashion_mini", "task": "auto", "quant": "none", "fold": "auto"}


def require_supplied(missing: Collection[str]) -> None:
    """Refuse to go on if any overrides are `missing`. They name code or credentials, which the user must give."""
    if missing:
        overrides = " ".join(missing)
        raise ParingError(
            f"a stored run never supplies code to import, or credentials. If you trust it, add: {overrides}"
        )


def _changed_keys(group: str, section: PlainData, typed: TypedKeys) -> PlainData:
    """Return the values in `section` that the user has typed, or that differ from the group's defaults."""
    defaults = defaults_of(f"{group}/{_USUAL_CHOICES[group]}")
    return {
        key: value for key, value in section.items() if value != defaults.get(key, MISSING) or f"{group}.{key}" in typed
    }


def inherit(values: PlainData, typed: TypedKeys, choices: PlainData, *, quiet: bool) -> set[str]:
    """Copy the model, data, task and quantization of the run in `start` into `values`, and return the copied keys.

    A group whose option the user has chosen is not copied, and single keys that the user has set are kept. `choices` is
    changed in place too: it gets the earlier run's option for each copied group.
    """
    if not isinstance(values.get("start"), str):
        return set()
    start = Path(values["start"]).expanduser()
    earlier = RunFolder(start).record() or RunFolder(start.parent.parent).record()  # `start` may be a checkpoint
    if earlier is None:
        return set()
    # `auto` is resolved afresh, since other data may lead to another task.
    if earlier.choices.get("task") == "auto":
        earlier.config.task = PluginConfig(kind="auto", metric=earlier.config.task.metric)
    inherited_groups = [
        group for group, usual in _USUAL_CHOICES.items() if group not in typed and choices.get(group) == usual
    ]
    for group in inherited_groups:
        users_values = _changed_keys(group, values[group], typed)
        repeats = paths_to_repeat({group: earlier.config[group]})
        # Code and credentials are not inherited, so the user must have set each of them again.
        require_supplied([word for path, word in repeats.items() if value_at(users_values, path[1:]) in (None, False)])
        values[group] = earlier.config[group] | users_values
        choices[group] = earlier.choices.get(group)
    kinds = [f"{group}={values[group]['kind']}" for group in inherited_groups]
    kinds = [kind for kind in kinds if kind != "task=auto"]
    if kinds and not quiet:
        say(f"From {start}, unless you choose them on the command line: {' '.join(kinds)}")
    return {f"{group}.{key}" for group in inherited_groups for key in values[group]}
