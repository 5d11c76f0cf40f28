"""`resume=`: going on with a run under its stored config.

The user may override only the settings that are no part of the recipe, which is all that decides the run's result. So
`logger=...` may change, but `optim.lr` may not. A `Record` is what a run has stored about itself, with its config, and
a `Request` is the command line that the user has typed now.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from paring.config.nested import value_at
from paring.config.plugins import movable_keys
from paring.config.schema import CHOICES, Config
from paring.config.validation import checkpoint_in, validate
from paring.config.words import key_of, value_of, without
from paring.errors import ParingError
from paring.recipes.composition import Request, compose, plain_values, prepared
from paring.recipes.hydra_internals import Hydra, parsed_overrides
from paring.run.storage.commands import Repeats, paths_to_repeat, require_supplied
from paring.run.storage.folder import RunFolder, folder_around
from paring.run.storage.records import Record, differences, is_free
from paring.system.files import PlainData


def _stored_record(source: Path) -> Record:
    """Return the record of the run whose folder or checkpoint is `source`."""
    if not source.exists():
        raise ParingError(f"resume={source} does not exist")
    if record := RunFolder(source).record():
        return record
    checkpoint = checkpoint_in(source)
    if not checkpoint.exists():
        raise ParingError(f"resume={source} is not a run's folder. To continue a sweep, repeat its command.")
    from paring.layers.checkpoints import read_checkpoint  # which loads torch

    section = read_checkpoint(checkpoint)["paring"]  # Paring's part of the checkpoint
    if "run" not in section:  # "run" holds the record
        raise ParingError(f"{checkpoint} was saved by your own Trainer, so resume it there, with ckpt_path=")
    return Record.from_stored(section["run"])


def _assign(values: PlainData, path: Sequence[str], value: Any) -> None:
    """Set the value at `path` in nested dicts, and create any dicts that are missing on the way."""
    for part in path[:-1]:
        if not isinstance(values.get(part), dict):
            values[part] = {}
        values = values[part]
    values[path[-1]] = value


def supply_again(hydra: Hydra, request: Request, values: Any, repeats: Repeats) -> list[str]:
    """Fill in the code and the credentials that a stored config may not supply, from the request.

    `values` is the stored config. `repeats` maps the path of each value that the user must give again to an override
    that would give it. Each of those paths is set in `values`, in place, to what the request's overrides and config
    files give for it. Return the overrides that the user still has to add.
    """
    fresh = plain_values(compose(hydra, request)) if repeats else {}
    missing = []
    for path, override in repeats.items():
        value = value_at(fresh, path)
        # A switch such as `trust_remote_code` counts as missing while it is false, which is its default.
        if value in (None, []) or (value_of(override) == "true" and not value):
            missing.append(override)
        else:
            _assign(values, path, value)
    return missing


def _refuse_conflicts(conflicts: list[str]) -> None:
    if conflicts:
        raise ParingError(
            "these settings conflict with the run's own:\n" + "\n".join(conflicts) + "\nLeave them out to go on. "
            "To compress a finished run further, name it as start=."
        )


def with_overrides(hydra: Hydra, request: Request, record: Record) -> Config:
    """Return the record's config with the request's overrides applied, and refuse any that change the recipe.

    Another option may be chosen only for a group such as `logger`, which is no part of the recipe. No stored value is
    interpolated, and no code is imported unless the request names it again.
    """
    values = {**copy.deepcopy(record.config), "accept_changes": False}  # that consent must be given anew each time
    conflicts = []
    overrides = without(prepared(hydra, request.overrides), "hydra*")
    # `prepared` marks an override of a plain key with `++`, as in `++optim.lr=0.1`. The others choose a group's option,
    # as in `optim=sgd`. They come first, so that choosing an option does not undo the overrides of its keys.
    for override in sorted(overrides, key=lambda override: override.startswith("++")):
        key = key_of(override)
        choice = value_of(override)
        if override.startswith("++"):
            # Hydra's parser turns the override's text into a value, which a config of one key turns into plain data.
            parsed = OmegaConf.create({"value": parsed_overrides([override])[0].value()})
            _assign(values, key.split("."), plain_values(parsed)["value"])
        elif is_free(key) and key in CHOICES:  # a group that is no part of the recipe
            values[key] = plain_values(compose(hydra, replace(request, overrides=[override])))[key]
        elif choice != record.choices.get(key, "none"):
            conflicts.append(f"  {key}: {record.choices.get(key)} -> {choice}")
    _refuse_conflicts(conflicts)

    # `paths_to_repeat` finds the keys that name code or credentials. The logger may be a new one by now.
    missing = supply_again(hydra, request, values, paths_to_repeat({**record.config, "logger": values["logger"]}))
    # `validate` imports the plug-ins, so the user must have named them before it is called.
    if values.get("plugins"):
        require_supplied(missing)  # raises if there are any
    config = validate(values)
    stored = validate({**record.config, "plugins": config.plugins})
    # The movable keys are the data's paths. They may differ, since the data is recognised by its content.
    _refuse_conflicts(differences(stored, config, movable_keys(config)))
    require_supplied(missing)
    return config


def resumed(hydra: Hydra, request: Request, source: Path, new_folder: Path) -> tuple[Record, Path]:
    """Return the record of the run to resume from `source`, and the folder to go on in.

    That is the run's own folder. It is `new_folder` if the user has set `hydra.run.dir`, or if `source` is a checkpoint
    other than a run's `last.ckpt`.
    """
    record = _stored_record(source)
    if record.command != request.command:
        raise ParingError(f"{source} is a run of `paring {record.command}`, so resume it with that command")
    earlier = copy.copy(record)
    checkpoint = checkpoint_in(source)
    resume_from = checkpoint if checkpoint.exists() else source
    record.config = with_overrides(hydra, request, record).changed(resume=str(resume_from))
    # This notes the present state of what the config does not show: the user's code, and the values that are redacted.
    # `changed_code_or_secrets` then lists what of that differs from the earlier record.
    record.identify()
    # A training that has saved nothing yet may go on with changed code, since it has no results to mix with.
    has_results = checkpoint.exists() or RunFolder(source).has_progress or record.command != "train"
    changed = record.changed_code_or_secrets(earlier) if has_results else []
    if changed:
        raise ParingError(
            "this run was started with other code or values:\n" + "\n".join(changed) + "\nUndo the edit or start a "
            "new run. If the edit changes no result, add accept_changes=true."
        )
    run_folder = folder_around(source)
    is_in_run_folder = source in (run_folder, RunFolder(run_folder).checkpoint)
    if is_in_run_folder and "hydra.run.dir" not in request.typed:
        return record, run_folder
    return record, new_folder
