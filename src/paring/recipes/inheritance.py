"""`start=`: the choices that a run takes over from the finished run that it compresses further."""

from pathlib import Path

from paring.config.defaults import defaults_of
from paring.config.nested import value_at
from paring.config.schema import PluginConfig
from paring.config.words import TypedKeys
from paring.reports.terminal import say
from paring.run.storage.commands import paths_to_repeat, require_supplied
from paring.run.storage.folder import RunFolder, folder_around
from paring.system.files import PlainData

# The groups that can be inherited, each with the option that it has when the user chooses none.
_USUAL_CHOICES = {"model": "small_cnn", "data": "fashion_mini", "task": "auto", "quant": "none", "fold": "auto"}


def inherit(values: PlainData, typed: TypedKeys, choices: PlainData, *, quiet: bool) -> set[str]:
    """Copy the model, data, task and quantization of the run in `start` into `values`, and return the copied keys.

    `values` is the new run's config. `typed` has the keys that the user has typed, such as "model" or "data.root".
    `choices` has the option of each config group, as in {"model": "small_cnn"}.

    A group whose option the user has chosen is not copied, and single keys that the user has set are kept. `choices` is
    changed in place too: it gets the earlier run's option for each copied group. Unless `quiet` is set, the user is
    told what was copied.
    """
    if not isinstance(values.get("start"), str):
        return set()
    start = Path(values["start"]).expanduser()
    earlier = RunFolder(folder_around(start)).record()
    if earlier is None:
        return set()
    # `auto` is resolved afresh, since other data may lead to another task.
    if earlier.choices.get("task") == "auto":
        earlier.config.task = PluginConfig(kind="auto", metric=earlier.config.task.metric)
    inherited_groups = [
        group for group, usual in _USUAL_CHOICES.items() if group not in typed and choices.get(group) == usual
    ]
    for group in inherited_groups:
        defaults = defaults_of(f"{group}/{choices[group]}")
        # These are the values that the user has typed, or that differ from the defaults. They are kept.
        users_values = {
            key: value
            for key, value in values[group].items()
            if key not in defaults or value != defaults[key] or f"{group}.{key}" in typed
        }
        # Code and credentials are not inherited, so the user must have set each of them again. `repeats` maps the path
        # of each, such as ("model", "_target_"), to the KEY=VALUE word that would set it.
        repeats = paths_to_repeat({group: earlier.config[group]})
        # `path[1:]` is the path within the group. A switch such as `trust_remote_code` is missing while it is False.
        require_supplied([word for path, word in repeats.items() if value_at(users_values, path[1:]) in (None, False)])
        values[group] = earlier.config[group] | users_values
        choices[group] = earlier.choices.get(group)
    kinds = [f"{group}={values[group]['kind']}" for group in inherited_groups]
    kinds = [kind for kind in kinds if kind != "task=auto"]
    if kinds and not quiet:
        say(f"From {start}, unless you choose them on the command line: {' '.join(kinds)}")
    return {f"{group}.{key}" for group in inherited_groups for key in values[group]}
