"""`resume=`: the stored config, with only such overrides as leave the recipe as it was."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from paring.cli.composition import Request, compose, plain_values, prepared
from paring.config.schema import GROUPS
from paring.config.validation import Config, validate
from paring.errors import ParingError
from paring.runs.commands import keys_to_repeat
from paring.runs.folder import RunFolder
from paring.runs.records import Record, differences, flatten, is_free, key_of


def _stored_record(source: Path) -> tuple[Record, Path | None]:
    """The record, and the checkpoint to go on from if there is one yet."""
    if not source.exists():
        raise ParingError(f"resume={source} does not exist")
    if source.is_dir():
        folder = RunFolder(source)
        if (record := folder.record()) is not None:
            return record, folder.checkpoint if folder.checkpoint.exists() else None
        if not folder.checkpoint.exists():
            raise ParingError(f"resume={source} is not a run's folder. To continue a sweep, repeat its command.")
        source = folder.checkpoint
    from paring.layers.checkpoints import read_checkpoint

    section = read_checkpoint(source)["paring"]
    if "run" not in section:
        raise ParingError(f"{source} was saved by your own Trainer, so resume it there, with ckpt_path=")
    return Record.from_stored(section["run"]), source


def with_overrides(hydra: Hydra, request: Request, record: Record) -> Config:
    """The record's config after the request's overrides. Nothing in the stored one is interpolated."""
    values, conflicts, given = {**copy.deepcopy(record.config), "accept_changes": False}, [], set()
    overrides = [o for o in prepared(hydra, request.overrides) if not key_of(o).startswith("hydra")]
    for override in sorted(overrides, key=lambda override: override.startswith("++")):
        key = key_of(override)
        if override.startswith("++"):
            parsed = OmegaConf.create({"value": OverridesParser.create().parse_override(override).value()})
            holder: Any = values
            for part in key.split(".")[:-1]:
                holder[part] = holder = holder.get(part) if isinstance(holder.get(part), dict) else {}
            holder[key.rpartition(".")[2]] = plain_values(parsed)["value"]
            given.add(".".join(key.split(".")[:2]))
        elif is_free(key) and key in GROUPS:
            values[key] = plain_values(compose(hydra, replace(request, overrides=[override])))[key]
        elif (choice := override.partition("=")[2]) != record.choices.get(key):
            conflicts.append(f"  {key}: {record.choices.get(key)} -> {choice}")
        elif key in GROUPS:  # the option's own file may be what names the code
            fresh = plain_values(compose(hydra, replace(request, overrides=[override])))[key]
            for name in (name for name in keys_to_repeat({key: values[key]}) if fresh.get(name.partition(".")[2])):
                values[key][name.partition(".")[2]] = fresh[name.partition(".")[2]]
                given.add(name)
    if not conflicts:
        config = validate(values)
        conflicts = differences(validate(record.config), config, ("data.root",))
    if conflicts:
        raise ParingError(
            "these settings conflict with the run's own:\n" + "\n".join(conflicts) + "\nLeave them out to go on. "
            "To start anew from a finished run, pass its model.safetensors as weights=."
        )
    if missing := [key for key in keys_to_repeat(record.config) if key not in given]:
        stored = dict(flatten(record.config))
        words = " ".join(f"{key}={stored[key] if key.endswith('._target_') else '...'}" for key in missing)
        raise ParingError(f"a stored run never supplies code to import, or credentials. If you trust it, add: {words}")
    return config


def resumed(hydra: Hydra, request: Request, source: Path, new_folder: Path) -> tuple[Record, Path]:
    """The job to run, and its folder: the run's own unless `hydra.run.dir` names another."""
    record, checkpoint = _stored_record(source)
    if record.command != request.command:
        raise ParingError(f"{source} is a run of `paring {record.command}`, so resume it with that command")
    earlier = copy.copy(record)
    record.config = {**with_overrides(hydra, request, record), "resume": str(checkpoint or source)}
    record.identify()
    if (checkpoint is not None or record.command != "train") and (changed := record.changed_unseen(earlier)):
        raise ParingError(
            "this run was started with other code or values:\n" + "\n".join(changed) + "\nUndo the edit or start a "
            "new run. If the edit changes no result, add accept_changes=true."
        )
    record.threads = record.config["threads"] or record.threads
    home = source if source.is_dir() else source.parent.parent
    at_home = source.is_dir() or source == RunFolder(home).checkpoint
    moved = any(key_of(override) == "hydra.run.dir" for override in request.overrides)
    return record, home if at_home and not moved else new_folder
