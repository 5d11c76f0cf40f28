"""Checking a whole config before any work, with a message that names the key and what is valid.

A section is one of the config's nested dicts. A group is a section for which the user chooses one option, also called
its kind, as in `prune=asp`. A schema is the pydantic model that checks a section.

The check also imports the user's plug-ins, and finds the files that the run will read.
"""

import importlib
from itertools import combinations
from pathlib import Path

from paring.config.checks import Scheduler, kinds_in, option_schema, section_schema
from paring.config.defaults import defaults_of
from paring.config.plugins import methods_in, require_compatible, target_of, task_of
from paring.config.schema import CHOICES, SECTIONS, Config
from paring.errors import ParingError, not_among
from paring.plugins.method import Method
from paring.plugins.options import Schema, checked
from paring.plugins.registry import METHODS, TARGETS
from paring.system.files import PlainData

_DEFAULT_EPOCHS = 3


def _require_section(name: str, values: object) -> PlainData:
    if not isinstance(values, dict):
        raise ParingError(f"{name}={values!r}: {name} is a section; set its keys, as in {name}.KEY=VALUE")
    return values


def _checked(prefix: str, schema: Schema, values: PlainData, owner: str) -> PlainData:
    """Check `values` against the schema, and return them as plain data.

    `prefix` goes before each key in a message, such as "prune.", and is empty at the config's top level. `owner` is
    what the message says the keys belong to, such as "prune=asp". If a key is unknown, the message names the other
    options of its group that do have that key.
    """

    def hint(key: str) -> str:
        # This gives the end of the message on an unknown key.
        group = prefix.removesuffix(".")
        kinds = kinds_in(group) if group in CHOICES else []
        # The key `_target_` is the field `target` of a schema.
        others = [kind for kind in kinds if key.strip("_") in option_schema(group, kind).model_fields]
        return f", but of {group}={'|'.join(others)}" if others else ""

    # At the top level, an unknown key may also be a misspelling of one of these names.
    neighbours = [] if prefix else [*SECTIONS, "experiment", "sweeps"]
    return checked(prefix, schema, values, owner, neighbours=neighbours, hint=hint).model_dump(by_alias=True)


def _trains_by_default(method: Method, config: Config) -> bool:
    """Return whether this method makes the run train, if the user has not said for how long."""
    if method.training == "none":  # it gains nothing from training
        return False
    # A `one_shot` method does without training if the model is compressed block by block.
    return not (task_of(config).by_blocks and method.one_shot)


def _settle_epochs(config: Config) -> None:
    """Give `trainer.max_epochs` a number, if the user has not."""
    trainer = config.trainer
    if trainer.max_steps == 0:
        trainer.max_epochs = 0
    elif trainer.max_epochs is None and trainer.max_steps > 0:  # `max_steps` is -1 if it is not set
        trainer.max_epochs = trainer.max_steps  # no limit, since an epoch has at least one step
    elif trainer.max_epochs is None:
        trains = any(_trains_by_default(method, config) for method in methods_in(config))
        trainer.max_epochs = _DEFAULT_EPOCHS if trains else 0


def _check_method(config: Config, method: Method) -> None:
    """Refuse a method's options if they cannot go together.

    If the config gives the method no goal, such as a sparsity, the method's usual goal is first written into it.
    """
    section = config.choice(method.group)
    options_class = method.options
    if method.training == "needed" and config.trainer.max_epochs == 0:
        raise ParingError(
            f"{method.group}={method.kind} acts in training only, so it needs trainer.max_epochs of at least 1"
        )
    # `goals` are the alternative keys that set the goal. `usual_goal` is a value for the first of them.
    if options_class.goals and all(section[goal] is None for goal in options_class.goals):
        section[options_class.goals[0]] = options_class.usual_goal
    keywords = options_class.keywords_from(section)
    # This option is not a key of the section, but follows from the target.
    if "runtime" in options_class.__dataclass_fields__:
        keywords["runtime"] = target_of(config).name
    options_class(**keywords).check(f"{method.group}.", config.trainer.max_epochs)


def validate(raw: PlainData) -> Config:
    """Check each section, fill in the values that depend on others, and refuse combinations that cannot work."""
    config = checked_sections(raw)
    if config.target not in TARGETS:
        raise ParingError(not_among(f"target={config.target} is unknown", config.target, TARGETS))
    _settle_epochs(config)
    methods = methods_in(config)
    trainer = config.trainer
    for method in methods:
        _check_method(config, method)
    for one, other in combinations(methods, 2):
        if one.callback == other.callback:
            raise ParingError(
                f"{one.group}={one.kind} and {other.group}={other.kind} are the same method; use one of them"
            )
    require_compatible(config)
    # Keeping the best weights and stopping early both watch the validation score.
    watching = [key for key in ("best", "patience") if config.checkpoint[key]]
    if watching and (trainer.limit_val_batches == 0 or trainer.check_val_every_n_epoch > 1):
        raise ParingError(f"checkpoint.{watching[0]} needs a validation after every epoch")
    return config


def import_plugins(names: object) -> None:
    """Import the modules that register a user's methods, tasks and targets."""
    for name in map(str, names if isinstance(names, list) else [names]):
        if not all(map(str.isidentifier, name.split("."))):
            raise ParingError(f"plugins: {name} is not a module's name")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ParingError(
                f"plugins: importing {name} needs {error.name}, in this folder or on PYTHONPATH"
            ) from error


def validate_group(group: str, section: object) -> PlainData:
    """Check the section of a config group, and fill in its defaults. A missing method section means `kind: none`."""
    if group == "task" and not isinstance(section, dict):  # a file may say just `task: NAME`
        section = {"kind": section or "auto"}
    if group in METHODS and section is None:
        section = {"kind": "none"}
    values = _require_section(group, section or {})
    kinds = kinds_in(group)
    kind = values.get("kind", "custom" if "_target_" in values else None)  # `_target_` names the user's own code
    if kind not in kinds:
        raise ParingError(not_among(f"{group}.kind={kind} is unknown", str(kind), kinds))
    return _checked(f"{group}.", option_schema(group, kind), defaults_of(f"{group}/{kind}") | values, f"{group}={kind}")


def checked_sections(raw: PlainData) -> Config:
    """Check each section by itself. A key that `raw` lacks gets its default, so a partial config works."""
    raw = dict(raw)
    for group in ("experiment", "sweeps"):
        if group in raw:
            raise ParingError(
                f"the {group} file's first line must be `# @package _global_`; "
                f"without it, its keys end up under {group}."
            )
    import_plugins(raw.get("plugins") or [])
    # First come the groups in which one option is chosen, as in `prune=asp`, and then the other sections. Each is taken
    # out of `raw` and `defaults`, so that only the keys of the top level are left in them at the end.
    config = {group: validate_group(group, raw.pop(group, None)) for group in CHOICES}
    defaults = defaults_of("config") | {"trainer": defaults_of("trainer/default")}
    for name, section in SECTIONS.items():
        if name not in CHOICES:
            merged = defaults.pop(name) | _require_section(name, raw.pop(name, {}))
            config[name] = _checked(f"{name}.", section_schema(section), merged, name)
    config |= _checked("", section_schema(Config), defaults | raw, owner="the config")
    if config["scheduler"] is not None:
        config["scheduler"] = _checked("scheduler.", Scheduler, config["scheduler"], "scheduler")
    if config["start"] and config["weights"]:
        raise ParingError("start and weights cannot be used together: a finished run brings its own dense baseline")
    return Config(config)


def checkpoint_in(path: Path) -> Path:
    """Return the checkpoint that a path stands for: itself, or the last one in a run's folder."""
    return path / "checkpoints" / "last.ckpt" if path.is_dir() else path


def named_paths(config: Config) -> dict[str, Path]:
    """Return the files and folders that the run reads, by their keys."""
    # `start` names an earlier run, by its folder or by one of its checkpoints.
    paths = {"weights": config.weights, "start": config.start and checkpoint_in(Path(config.start))}
    if config.data.kind in ("folder", "table", "text"):
        paths |= {f"data.{key}": config.data.get(key) for key in ("root", "train", "val", "test")}
    # A key that the chosen method does not have reads as None, and is left out at the end.
    paths |= {f"{group}.sensitivities": config.choice(group).sensitivities for group in METHODS}
    paths["prune.initial"] = config.prune.initial
    if config.distill.teacher not in ("dense", "ema"):  # any other teacher is a file
        paths["distill.teacher"] = config.distill.teacher
    return {key: Path(path) for key, path in paths.items() if path is not None}


def require_files(config: Config) -> None:
    for key, path in named_paths(config).items():
        if not path.exists():
            raise ParingError(f"{key}={path} does not exist")
