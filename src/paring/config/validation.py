"""Checking a whole config before any work, with a message that names the key and what is valid."""

import importlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from paring.callbacks.options import Grids
from paring.config import language, schema
from paring.config.defaults import defaults_of
from paring.config.schema import Config as Config
from paring.config.schema import choice_in
from paring.errors import ParingError, not_among
from paring.plugins.options import checked, schema_of
from paring.plugins.registry import METHODS, Method

_DEFAULT_EPOCHS = 3


def _section(name: str, values: object) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ParingError(f"{name}={values!r}: {name} is a section; set its keys, as in {name}.KEY=VALUE")
    return values


def _checked(prefix: str, section: type[BaseModel], values: Mapping[str, Any], owner: str) -> dict[str, Any]:
    def hint(key: str) -> str:
        choices = schema.options_in(group) if (group := prefix[:-1]) in schema.GROUPS else {}
        others = [kind for kind, other in choices.items() if key.strip("_") in other.model_fields]
        return f", but of {group}={'|'.join(others)}" if others else ""

    neighbours = [] if prefix else [*schema.GROUPS, *schema.SECTIONS, "experiment", "sweeps"]
    return checked(prefix, section, values, owner, neighbours=neighbours, hint=hint).model_dump(by_alias=True)


def methods_in(config: Config) -> list[Method]:
    return [METHODS[group][kind] for group in METHODS if (kind := choice_in(config, group)["kind"]) != "none"]


def _settle(config: Config) -> None:
    """Fill in the values that depend on others, and refuse combinations that cannot work."""
    methods, trainer = methods_in(config), config["trainer"]
    if trainer["max_epochs"] is None and trainer["max_steps"] > 0:
        trainer["max_epochs"] = trainer["max_steps"]  # no limit, since an epoch has at least one step
    if trainer["max_epochs"] is None:
        trainer["max_epochs"] = _DEFAULT_EPOCHS if any(method.training != "none" for method in methods) else 0
    if trainer["max_steps"] == 0:
        trainer["max_epochs"] = 0
    for method in methods:
        section, options = choice_in(config, method.group), method.options
        if method.training == "needed" and trainer["max_epochs"] == 0:
            choice = f"{method.group}={method.kind}"
            raise ParingError(f"{choice} acts in training only, so it needs trainer.max_epochs of at least 1")
        if options.goals and all(section[goal] is None for goal in options.goals):
            section[options.goals[0]] = options.usual_goal
        given = {
            **options.keywords_from(section),
            **({"runtime": config["target"]} if issubclass(options, Grids) else {}),
        }
        if language.ships_as_folder(config) and given.get("format") == "fp8":  # which a folder can hold
            given["format"] = "int"
        options(**given).check(f"{method.group}.", trainer["max_epochs"])
    for callback, count in Counter(method.callback for method in methods).items():
        if count > 1:
            both = " and ".join(f"{method.group}={method.kind}" for method in methods if method.callback == callback)
            raise ParingError(f"{both} are the same method; use one of them")
    if config["start"] is not None and config["weights"] is not None:
        raise ParingError("start and weights cannot be used together: a finished run brings its own dense baseline")
    if language.is_language(config):
        language.require_fit(config)
    elif (config["task"]["kind"], config["target"]) == ("detection", "cuda"):
        raise ParingError("a detector's file holds its NMS, which target=cuda cannot; use target=tensorrt")
    elif config["target"] == "llamacpp":
        raise ParingError("target=llamacpp is for a language model: model=hf model.name=... data=text")
    watching = [key for key in ("best", "patience") if config["checkpoint"][key]]
    if watching and (trainer["limit_val_batches"] == 0 or trainer["check_val_every_n_epoch"] > 1):
        raise ParingError(f"checkpoint.{watching[0]} needs a validation after every epoch")


def import_plugins(names: object) -> None:
    """Import the modules that register a user's methods."""
    for name in names if isinstance(names, list) else [names]:
        if not all(map(str.isidentifier, str(name).split("."))):
            raise ParingError(f"plugins: {name} is not a module's name")
        try:
            importlib.import_module(str(name))
        except ModuleNotFoundError as error:
            raise ParingError(
                f"plugins: importing {name} needs {error.name}, in this folder or on PYTHONPATH"
            ) from error


def validate_group(group: str, given: object) -> dict[str, Any]:
    """A group that an earlier release did not have is switched off."""
    given = {"kind": given or "auto"} if group == "task" and not isinstance(given, dict) else given  # as a plain key
    values = {"kind": "none"} if given is None and group in METHODS else _section(group, given or {})
    kinds = [*schema.GROUPS[group], *METHODS.get(group, ())]
    kind = values.get("kind", "custom" if "_target_" in values else None)
    if not isinstance(kind, str) or kind not in kinds:
        raise ParingError(not_among(f"{group}.kind={kind} is unknown", str(kind), kinds))
    method = METHODS.get(group, {}).get(kind)
    section = schema.GROUPS[group][kind] if method is None else schema_of(method.options, strict=True)
    return _checked(f"{group}.", section, {**defaults_of(f"{group}/{kind}"), **values}, f"{group}={kind}")


def validate(raw: Mapping[str, Any]) -> Config:
    """Keys that `raw` lacks get their defaults, so partial files and configs of earlier releases work."""
    defaults, raw = defaults_of("config"), dict(raw)
    for group in raw.keys() & {"experiment", "sweeps"}:
        raise ParingError(
            f"the {group} file's first line must be `# @package _global_`; without it, its keys end up under {group}."
        )
    config: dict[str, Any] = {}
    import_plugins(raw.get("plugins") or [])
    config.update({group: validate_group(group, raw.pop(group, None)) for group in schema.GROUPS})
    defaults["trainer"] = defaults_of("trainer/default")
    for name in schema.SECTIONS:
        merged = {**defaults.pop(name), **_section(name, raw.pop(name, {}))}
        config[name] = _checked(f"{name}.", schema.schema_for(name), merged, name)
    config.update(_checked("", schema.schema_for("top"), {**defaults, **raw}, "the config"))
    if config["scheduler"] is not None:
        config["scheduler"] = _checked("scheduler.", schema.Scheduler, config["scheduler"], "scheduler")
    _settle(checked_config := cast(Config, config))
    return checked_config


def checkpoint_in(path: Path) -> Path:
    """A run's folder stands for its last checkpoint."""
    return path / "checkpoints" / "last.ckpt" if path.is_dir() else path


def named_paths(config: Config) -> dict[str, Path]:
    teacher = config["distill"].get("teacher")
    paths = {
        "weights": config["weights"],
        "start": config["start"] and checkpoint_in(Path(config["start"])),
        "data.root": config["data"]["root"] if config["data"]["kind"] in ("folder", "table") else None,
        **{
            f"data.{split}": config["data"][split]
            for split in ("train", "val", "test")
            if config["data"]["kind"] == "text"
        },
        **{f"{group}.sensitivities": choice_in(config, group).get("sensitivities") for group in METHODS},
        "prune.initial": choice_in(config, "prune").get("initial"),
        "distill.teacher": None if teacher in ("dense", "ema") else teacher,
    }
    return {key: Path(path) for key, path in paths.items() if path is not None}


def require_files(config: Config) -> None:
    for key, path in named_paths(config).items():
        if not path.exists():
            raise ParingError(f"{key}={path} does not exist")
