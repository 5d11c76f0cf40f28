"""`resume=`: the stored config, with only such overrides as leave the recipe as it was."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from paring.config.nested import value_at
from paring.config.plugins import movable_keys
from paring.config.schema import CHOICES, Config
from paring.config.validation import validate
from paring.config.words import key_of, value_of, without
from paring.errors import ParingError
from paring.recipes.composition import Request, compose, plain_values, prepared
from paring.recipes.hydra_internals import Hydra, parsed_overrides
from paring.recipes.inheritance import require_supplied
from paring.run.storage.commands import Repeats, paths_to_repeat
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record, differences, is_free
from paring.system.files import PlainData


def _stored_record(source: Path) -> tuple[Record, Path | None]:
    """Return the run's record, and the checkpoint to go on from if there is one yet."""
    if not source.exists():
        raise ParingError(f"resume={source} does not exist")
    if source.is_dir():
        folder = RunFolder(source)
        if record := folder.record():
            return record, folder.checkpoint if folder.checkpoint.exists() else None
        if not folder.checkpoint.exists():
            raise ParingError(f"resume={source} is not a run's folder. To continue a sweep, repeat its command.")
        source = folder.checkpoint
    from paring.layers.checkpoints import read_checkpoint

    section = read_checkpoint(source)["paring"]
    if "run" not in section:
        raise ParingError(f"{source} was saved by your own Trainer, so resume it there, with ckpt_path=")
    return Record.from_stored(section["run"]), source


def _assign(values: PlainData, path: Sequence[str], value: Any) -> None:
    """Set the value at `path` in nested dicts, and create any dicts that are missing on the way."""
    for part in path[:-1]:
        if not isinstance(values.get(part), dict):
            values[part] = {}
        values = values[part]
    values[path[-1]] = value


def supply_again(hydra: Hydra, request: Request, values: Any, repeats: Repeats) -> list[str]:
    """Fill in the code and the credentials that a stored config may not supply, from the request.

    Each path in `repeats` is set in `values`, in place, to what the request's overrides and config files give for it.
    Return the overrides that the user still has to add.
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


def _overridden(hydra: Hydra, request: Request, record: Record) -> PlainData:
    """Return a copy of the stored config with the request's overrides applied.

    Choosing another option for a group is refused, except for a group such as `logger` that is no part of the recipe.
    """
    values = {**copy.deepcopy(record.config), "accept_changes": False}
    conflicts = []
    overrides = without(prepared(hydra, request.overrides), "hydra*")
    # `prepared` marks plain keys with `++`. Groups come first, so that choosing an option does not undo its keys.
    for override in sorted(overrides, key=lambda override: override.startswith("++")):
        key, choice = key_of(override), value_of(override)
        if override.startswith("++"):
            parsed = OmegaConf.create({"value": parsed_overrides([override])[0].value()})
            _assign(values, key.split("."), plain_values(parsed)["value"])
        elif is_free(key) and key in CHOICES:
            values[key] = plain_values(compose(hydra, replace(request, overrides=[override])))[key]
        elif choice != record.choices.get(key, "none"):
            conflicts.append(f"  {key}: {record.choices.get(key)} -> {choice}")
    _refuse_conflicts(conflicts)
    return values


def with_overrides(hydra: Hydra, request: Request, record: Record) -> Config:
    """Return the record's config with the request's overrides applied, and refuse any that change the recipe.

    No stored value is interpolated, and no code is imported unless the request names it again.
    """
    values = _overridden(hydra, request, record)
    missing = supply_again(hydra, request, values, paths_to_repeat({**record.config, "logger": values["logger"]}))
    # `validate` imports the plug-ins, so the user must have named them before it is called.
    if values.get("plugins"):
        require_supplied(missing)
    config = validate(values)
    stored = validate({**record.config, "plugins": config.plugins})
    _refuse_conflicts(differences(stored, config, movable_keys(config)))
    require_supplied(missing)
    return config


def resumed(hydra: Hydra, request: Request, source: Path, new_folder: Path) -> tuple[Record, Path]:
    """Return the record of the run to resume from `source`, and the folder to go on in.

    That is the run's own folder. It is `new_folder` if the user has set `hydra.run.dir`, or if `source` is a checkpoint
    other than a run's `last.ckpt`.
    """
    record, checkpoint = _stored_record(source)
    if record.command != request.command:
        raise ParingError(f"{source} is a run of `paring {record.command}`, so resume it with that command")
    earlier = copy.copy(record)
    record.config = with_overrides(hydra, request, record).changed(resume=str(checkpoint or source))
    record.identify()
    has_results = checkpoint is not None or record.command != "train"
    changed = record.changed_unseen(earlier) if has_results else []
    if changed:
        raise ParingError(
            "this run was started with other code or values:\n" + "\n".join(changed) + "\nUndo the edit or start a "
            "new run. If the edit changes no result, add accept_changes=true."
        )
    record.threads = record.config.threads or record.threads
    run_folder = source if source.is_dir() else source.parent.parent
    is_in_run_folder = source.is_dir() or source == RunFolder(run_folder).checkpoint
    has_chosen_folder = "hydra.run.dir" in map(key_of, request.overrides)
    return record, run_folder if is_in_run_folder and not has_chosen_folder else new_folder
