"""Checking a whole config before any work, with a message that names the key and what is valid."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paring.config import schema
from paring.config.defaults import defaults_of
from paring.errors import ParingError

Config = dict[str, Any]
"""A checked config, as plain data."""
_DEFAULT_EPOCHS = 3
_GOALS = {  # the keys of which one is given, and the value of the first if none is
    "magnitude": (("sparsity", "ratios", "threshold"), 0.5),
    "gradual": (("sparsity", "ratios"), 0.8),
    "sensitive": (("sparsity", "acc_loss_threshold", "max_drop"), 0.7),
    "channel": (("macs", "sparsity"), 0.5),
}


def not_among(what: str, word: str, valid: Collection[str]) -> str:
    close = get_close_matches(word, list(valid), 1)
    return f"{what}{f' (did you mean {close[0]}?)' if close else ''}. Valid: {', '.join(valid) or 'none'}"


def _checked(prefix: str, section: type[schema.Section], values: Mapping[str, Any], owner: str) -> dict[str, Any]:
    try:
        return section.model_validate(values).model_dump(by_alias=True)
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        problems = [problem for problem in error.errors() if problem["loc"][0] == first["loc"][0]]
    if first["type"] in ("extra_forbidden", "invalid_key"):
        valid = [name for name in section.model_fields if name != "kind"]
        valid += [] if prefix else [*schema.GROUPS, *schema.SECTIONS, "experiment", "sweeps"]
        others = [k for k, s in schema.GROUPS.get(prefix[:-1], {}).items() if field in s.model_fields]
        hint = f", but of {prefix[:-1]}={'|'.join(others)}" if others else ""
        raise ParingError(not_among(f"{prefix}{field} is not a key of {owner}{hint}", field, valid))
    if values.get(field) is None:
        raise ParingError(f"{owner} needs a value for {prefix}{field}")
    wanted = dict.fromkeys(p["msg"].removeprefix("Input ").removeprefix("Value error, ") for p in problems)
    inner = "" if first["input"] == values[field] else f" {first['input']!r}"
    raise ParingError(f"{prefix}{field}={values[field]!r}:{inner} {', or '.join(wanted)}")


def _section(name: str, values: object) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ParingError(f"{name}={values!r}: {name} is a section; set its keys, as in {name}.KEY=VALUE")
    return values


def _settle_pruning(config: Config) -> None:
    prune, epochs = config["prune"], config["trainer"]["max_epochs"]
    if prune["kind"] in _GOALS:
        keys, default = _GOALS[prune["kind"]]
        given = [f"prune.{key}" for key in keys if prune[key] is not None]
        if len(given) > 1:
            raise ParingError(f"{' and '.join(given)} cannot be used together; set all but one to null")
        if not given:
            prune[keys[0]] = default
    if "m" in prune and prune["n"] >= prune["m"]:
        raise ParingError(f"prune.n={prune['n']} is the number kept, so it must be below prune.m={prune['m']}")
    if prune.get("mask_algo") == "mask_2d_best" and prune["m"] > 4:
        raise ParingError("prune.mask_algo=mask_2d_best needs prune.m <= 4. Valid above: mask_1d, mask_2d_greedy")
    if prune["kind"] == "obs" and prune["sparsity"] is not None and (prune["n"], prune["m"]) != (2, 4):
        raise ParingError("prune.sparsity and prune.n or prune.m cannot be used together")
    if "start_epoch" in prune:
        start, end = prune["start_epoch"], prune["end_epoch"]
        if end is not None and end <= start:
            raise ParingError(f"prune.end_epoch={end} must be above prune.start_epoch={start}")
        if 0 < epochs <= start:
            raise ParingError(f"prune.start_epoch={start} must be below trainer.max_epochs={epochs}")
    if prune["kind"] == "gradual" and prune["initial_sparsity"] > (prune["sparsity"] or 1):
        raise ParingError("prune.initial_sparsity must not be above prune.sparsity")


def _settle(config: Config) -> None:
    """Fill in the values that depend on others, and refuse combinations that cannot work."""
    kinds, trainer = {group: config[group]["kind"] for group in schema.GROUPS}, config["trainer"]
    learners = [f"{g}={kinds[g]}" for g in ("prune", "ema", "distill") if kinds[g] in ("srste", "ema", "kd")]
    if trainer["max_epochs"] is None and trainer["max_steps"] > 0:
        trainer["max_epochs"] = trainer["max_steps"]  # no limit, since an epoch has at least one step
    if trainer["max_epochs"] is None:
        trains = learners or kinds["prune"] != "none" or kinds["quant"] in ("qat", "lsq")
        trainer["max_epochs"] = _DEFAULT_EPOCHS if trains or kinds["fold"] in ("fast", "exact") else 0
    if trainer["max_steps"] == 0:
        trainer["max_epochs"] = 0
    if learners and trainer["max_epochs"] == 0:
        raise ParingError(f"{learners[0]} acts in training only, so it needs trainer.max_epochs of at least 1")
    _settle_pruning(config)
    watching = [key for key in ("best", "patience") if config["checkpoint"][key]]
    if watching and (trainer["limit_val_batches"] == 0 or trainer["check_val_every_n_epoch"] > 1):
        raise ParingError(f"checkpoint.{watching[0]} needs a validation after every epoch")


def validate(raw: Mapping[str, Any]) -> Config:
    """Keys that `raw` lacks get their defaults, so partial files and configs of earlier releases work."""
    defaults, raw = defaults_of("config"), dict(raw)
    for group in raw.keys() & {"experiment", "sweeps"}:
        raise ParingError(
            f"the {group} file's first line must be `# @package _global_`; without it, its keys end up under {group}."
        )
    config: Config = {}
    for group, kinds in schema.GROUPS.items():
        values = _section(group, raw.pop(group, {}))
        kind = values.get("kind", "custom" if "_target_" in values else None)
        if not isinstance(kind, str) or kind not in kinds:
            raise ParingError(not_among(f"{group}.kind={kind} is unknown", str(kind), kinds))
        merged = {**defaults_of(f"{group}/{kind}"), **values}
        config[group] = _checked(f"{group}.", kinds[kind], merged, f"{group}={kind}")
    defaults["trainer"] = defaults_of("trainer/default")
    for name, section in schema.SECTIONS.items():
        merged = {**defaults.pop(name), **_section(name, raw.pop(name, {}))}
        config[name] = _checked(f"{name}.", section, merged, name)
    config.update(_checked("", schema.Top, {**defaults, **raw}, "the config"))
    _settle(config)
    return config


def named_paths(config: Config) -> dict[str, Path]:
    teacher = config["distill"].get("teacher")
    paths = {
        "weights": config["weights"],
        "data.root": config["data"]["root"] if config["data"]["kind"] == "folder" else None,
        "prune.sensitivities": config["prune"].get("sensitivities"),
        "distill.teacher": None if teacher in ("dense", "ema") else teacher,
    }
    return {key: Path(path) for key, path in paths.items() if path is not None}


def require_files(config: Config) -> None:
    for key, path in named_paths(config).items():
        if not path.exists():
            raise ParingError(f"{key}={path} does not exist")
