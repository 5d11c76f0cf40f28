"""From the command line to a config, through Hydra.

An override is a word of the command line, such as `prune=asp` or `optim.lr=0.1`. A key counts as "typed" if the user
has set it, so that it does not merely have its default value. A `Record` is what a run stores about itself: its
command, its overrides and its checked config.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from paring.config.choices import with_defaults
from paring.config.code_keys import code_keys
from paring.config.defaults import CONF, defaults_of
from paring.config.effects import idle_keys
from paring.config.plugins import evident_task
from paring.config.schema import Config, plain_data
from paring.config.validation import checked_sections, import_plugins, named_paths, require_files, validate
from paring.config.words import Overrides, key_of, plugins_named, value_of, without
from paring.errors import ParingError, first_line, not_among, warn
from paring.plugins.registry import TARGETS
from paring.plugins.task import Task
from paring.recipes.hydra_internals import Hydra, keys_in_own_files, new_hydra, parsed_overrides
from paring.recipes.inheritance import inherit
from paring.recipes.job_names import job_folder_name
from paring.recipes.overrides import as_meant, require_bounded_interpolation
from paring.run.storage.records import Record
from paring.system.digests import file_digest
from paring.system.files import PlainData, absolute_path

if TYPE_CHECKING:
    from paring.run.given import GivenSource


@dataclass
class Request:
    """A command with its overrides and Hydra's flags, as the user has typed it."""

    command: str
    overrides: list[str]
    config_dir: str | None = None
    config_name: str | None = None
    source: "GivenSource | None" = None
    """Supplies the objects that were passed to `paring.compress`, which no key of the config names."""
    found_tasks: dict[str, Task] = field(default_factory=dict)
    """A cache of what `task=auto` resolved to for each model and data, which the jobs of a sweep mostly share."""

    @property
    def typed(self) -> dict[str, str]:
        """Return the last value that the overrides give each key."""
        return {key_of(override): value_of(override) for override in self.overrides}

    @property
    def flags(self) -> list[str]:
        """Return `config_dir` and `config_name` as flags of a command line."""
        flags = []
        if self.config_dir is not None:
            flags += ["--config-dir", str(Path(self.config_dir).absolute())]
        if self.config_name is not None:
            flags += ["--config-name", self.config_name]
        return flags


def prepare_config_folder(request: Request) -> Path | None:
    """Return the folder of the user's configs, and make the Python files beside those configs importable.

    The folder, and each folder in it that has configs, is added to `sys.path` if it holds a Python file.
    """
    if request.config_dir is None:
        return None
    folder = absolute_path(request.config_dir)
    if not folder.is_dir():
        raise ParingError(f"--config-dir {folder} is not a folder")
    # The glob matches both `.yaml` and `.yml`.
    for candidate in (folder, *sorted(path.parent for path in folder.glob("*/*.y*ml"))):
        if str(candidate) not in sys.path and any(candidate.glob("*.py")):
            sys.path.append(str(candidate))
    return folder


def _explained(error: Exception) -> str:
    """Return the part of Hydra's message that a user needs, with advice for the two most common mistakes."""
    # Cut off Hydra's search path and its link. If no text is left, the error's cause has the message.
    text = str(error).partition("\nConfig search path")[0].partition("\nSee https")[0].strip() or str(error.__cause__)
    # This is how Hydra complains of an experiment's or a sweep's file that lacks the header line.
    if re.match(r"In '(experiment|sweeps)/.*Could not override '\w+@", text):
        text += "\nThe file's first line must be `# @package _global_`."
    if "Parse" in type(error).__name__:
        text += "\nQuote a value that holds spaces, commas or =, as in \"data.root='my, images'\"."
    return text


@contextmanager
def hydra_for(request: Request) -> Iterator[Hydra]:
    """Provide a Hydra for this request, and turn its errors into `ParingError`s.

    `@hydra.main` is not used, because it makes folders before the config is checked, and prints tracebacks.
    """
    callers_hydra = GlobalHydra.instance().hydra  # a script that calls compress may use Hydra itself
    callers_config = HydraConfig.instance().cfg
    setbase("1.3")  # Hydra's `version_base`, which `@hydra.main` would set
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    # The shipped configs name the output folders with these two interpolations.
    OmegaConf.register_new_resolver("paring_stamp", lambda: stamp, replace=True)
    OmegaConf.register_new_resolver("paring_job", job_folder_name, replace=True)
    GlobalHydra.instance().clear()
    try:
        folder = prepare_config_folder(request)
        if folder and not request.config_name and any(folder.glob("config.y*ml")):
            warn(f"the config file in {folder} is not used; to make it the main config, add --config-name config")
        import_plugins(plugins_named(request.overrides))  # other overrides may choose what plug-ins register
        yield new_hydra(folder, own_main=bool(request.config_name))
    except RecursionError:
        raise ParingError("the config is circular or too deep: see its defaults lists and interpolations") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise ParingError(_explained(error)) from error
    finally:
        GlobalHydra.instance().hydra = callers_hydra
        HydraConfig.instance().cfg = callers_config


def _for_hydra(hydra: Hydra, override: str) -> str:
    """Rewrite one override as Hydra should get it.

    A plain key gets the prefix `++`, so that Hydra accepts even an unknown key. The schema refuses it later, with a
    better message than Hydra's. For a config group, the chosen option is checked here.
    """
    if override.startswith("~"):  # Hydra's syntax for deleting a key
        return override
    key, equals, value = override.partition("=")
    if not equals:
        raise ParingError(f"{override!r} is not an override; write KEY=VALUE, with no spaces around the =")
    name = key.lstrip("+")
    # A config group is a folder with a file for each option. A file whose name begins with `_` is no option.
    files = [] if "." in name else hydra.config_loader.get_group_options(name)
    options = [option for option in files if not option.startswith("_")]
    if not options:  # it is a plain key, not a config group
        value = as_meant(name, value)  # which quotes a value that Hydra would misread
        return f"{key}={value}" if name.startswith("hydra") else f"++{name}={value}"
    if re.fullmatch(r"[\w,-]+", value):  # one option's name, or a sweep's list of names
        for choice in value.split(","):
            if choice not in options:
                raise ParingError(not_among(f"{name}={choice} is not an option", choice, options))
    # Paring's own groups lose any `+`. For a user's group, the override is passed on as it was typed.
    is_shipped_group = (CONF / name).is_dir() or name == "sweeps"
    return f"{name}={value}" if is_shipped_group else override


def prepared(hydra: Hydra, overrides: Overrides) -> list[str]:
    """Return the overrides rewritten for Hydra, preceded by any overrides that the chosen target implies."""
    targets = (target for name, target in TARGETS.items() if f"target={name}" in overrides)
    # An implied override gives way if the user has set the same key.
    implied = [word for target in targets for word in target.implies if key_of(word) not in map(key_of, overrides)]
    return [_for_hydra(hydra, override) for override in (*implied, *overrides)]


def compose(hydra: Hydra, request: Request, *, multirun: bool = False) -> DictConfig:
    """Return the config that Hydra composes for the request. It is not checked yet."""
    mode = RunMode.MULTIRUN if multirun else RunMode.RUN
    overrides = prepared(hydra, request.overrides)
    try:
        return hydra.compose_config(request.config_name or "config", overrides, mode)
    except ParingError:
        raise
    except (ValueError, TypeError) as error:
        raise ParingError(f"cannot apply the overrides: {first_line(error)}") from error


def folder_of(composed: DictConfig) -> Path:
    """Return the folder that a composed config gives its run."""
    return absolute_path(composed.hydra.run.dir)


def plain_values(composed: DictConfig) -> PlainData:
    """Return a composed config as plain data, with its interpolations resolved and without Hydra's own part."""
    unresolved: Any = OmegaConf.to_container(composed)
    unresolved.pop("hydra", None)
    require_bounded_interpolation(unresolved)
    try:
        return {str(key): _resolved(composed[key]) for key in unresolved}
    except OmegaConfBaseException as error:
        raise ParingError(first_line(error)) from error


def _resolved(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value


def typed_keys(request: Request, overrides: Overrides) -> set[str]:
    """Return the groups and keys that the user has set: on the command line, in their files or in an experiment."""
    typed = set(map(key_of, overrides))
    job_overrides = without(overrides, "hydra*")  # leaves out Hydra's own settings
    # An override such as `optim={lr:0.1}` sets each key between its braces.
    whole_sections = [override for override in job_overrides if re.match(r"[^.=]*=\{", override)]
    for override in parsed_overrides(whole_sections):
        typed |= {f"{override.key_or_group}.{key}" for key in cast(PlainData, override.value())}
    if request.config_dir is not None or typed & {"experiment", "sweeps"}:  # files may set keys too
        hydra = GlobalHydra.instance().hydra  # it is None in a launcher's worker process
        hydra = hydra or new_hydra(prepare_config_folder(request), own_main=bool(request.config_name))
        typed |= keys_in_own_files(hydra, request.config_name or "config", prepared(hydra, job_overrides))
    return typed


def _with_task(request: Request, values: PlainData) -> PlainData:
    """Return the composed values with `task=auto` replaced by the section of the task that it stands for.

    If the config alone does not tell the task, the model and the data are inspected, and the answer is cached in the
    request. This must come before the defaults are applied, since some of them depend on the task.
    """
    chosen = values.get("task") or "auto"
    if isinstance(chosen, dict):
        chosen = chosen.get("kind")
    if chosen != "auto":
        return values
    # Options such as `task.language` belong to the task that is found, and can be checked only once it is known.
    given = values["task"] if isinstance(values.get("task"), dict) else {}
    options = {key: value for key, value in given.items() if key not in ("kind", "metric")}
    without_options = values | {"task": {"kind": "auto", "metric": given.get("metric")}}
    config = checked_sections(with_defaults(without_options, typed=()))
    cache_key = repr([config.model, config.data, config.task, config.weights])
    task = evident_task(config) or request.found_tasks.get(cache_key)
    if task is None:
        from paring.tasks.choice import task_for, task_for_objects  # which load torch

        require_files(config)
        task = task_for_objects(request.source.objects, config) if request.source else task_for(config)
        request.found_tasks[cache_key] = task
    section = defaults_of(f"task/{task.name}")
    if config.task.metric is not None:
        section["metric"] = config.task.metric
    return values | {"task": section | options}


def config_for(request: Request) -> Config:
    """Return the checked config of a request that starts no run. Its task may still be `auto`."""
    with hydra_for(request) as hydra:
        return validate(with_defaults(plain_values(compose(hydra, request)), typed_keys(request, request.overrides)))


def show_config(request: Request, part: str, *, resolve: bool) -> None:
    """Print the `part` of the config that `--cfg` asks for.

    For the part "job", that is the config that would run. Saved to a file and used as the config, it gives the same
    run. The other parts, "hydra" and "all", are left to Hydra, which resolves their interpolations if `resolve` is set.
    """
    with hydra_for(request) as hydra:
        if part != "job":
            hydra.show_cfg(
                request.config_name or "config",
                prepared(hydra, request.overrides),
                cfg_type=part,
                package=None,
                resolve=resolve,
            )
            return
        composed = compose(hydra, request)
        typed = typed_keys(request, request.overrides)
        values = plain_values(composed)
        # If `start` names an earlier run, `inherit` copies its settings into `values`, and returns their keys.
        typed |= inherit(values, typed, dict(composed.hydra.runtime.choices), quiet=True)
        asked_for_baseline = "baseline.epochs" in typed and values["baseline"].get("epochs") is not None
        with suppress(ParingError):  # an incomplete config is shown too, since this is how its keys are looked up
            values = _with_task(request, values)
        values = with_defaults(values, typed)
        with suppress(ParingError):
            values = validate(values)
        values = plain_data(values)
        if values["model"].get("head") == "auto" and not asked_for_baseline and values["baseline"]["epochs"]:
            # This number is only a default. If the printed config were read back from a file, the number would count
            # as typed and so ask for a baseline, which gives the model a new head.
            values["baseline"]["epochs"] = None
        print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")


def record_of(
    request: Request, composed: DictConfig, hydra_settings: Any, *, is_one_of_several_jobs: bool = False
) -> Record:
    """Check a composed config, and return the record of its run.

    `hydra_settings` is the `hydra` section of the config. If the run `is_one_of_several_jobs`, as in a sweep or a
    search, a key that has no effect on it may be meant for the others.
    """
    # Hydra's "task" overrides are all those that are not for Hydra itself. They have nothing to do with `task=`.
    overrides = [override.removeprefix("++") for override in hydra_settings.overrides.task]
    # The option that is chosen in each config group, without nested groups such as `hydra/launcher`.
    choices = {group: choice for group, choice in hydra_settings.runtime.choices.items() if "/" not in group}
    values = plain_values(composed)
    typed = typed_keys(request, overrides)
    # These are the keys that it copies from the run in `start`.
    inherited = inherit(values, typed, choices, quiet=is_one_of_several_jobs)
    config = validate(with_defaults(_with_task(request, values), typed | inherited))
    # A scan, a search and a job that a W&B agent has started count as one of several too.
    is_one_of_several_jobs = is_one_of_several_jobs or request.command != "train" or "WANDB_SWEEP_ID" in os.environ
    try:
        # Idle keys are typed keys that have no effect on this run. A run on its own refuses them.
        idle = idle_keys(config, typed, is_one_of_several_jobs=is_one_of_several_jobs)
    except ParingError:
        if code_keys(config):  # a mistake in one of the user's own classes is reported first
            from paring.run.parts import try_parts  # which loads torch

            try_parts(config)
        raise
    # The idle keys are dropped so that the job's recorded command is not refused when it is run alone.
    if request.command == "train":
        overrides = without(overrides, *idle)
    # Identify each file that the run reads, such as its weights, by 16 hex digits.
    digests = {key: file_digest(path, digits=16) for key, path in named_paths(config).items() if path.is_file()}
    if request.source:
        digests |= request.source.results(config)  # digests of the objects that were passed to `paring.compress`
    record = Record(request.command, config, overrides, request.flags, choices, files=digests)
    record.identify()  # which adds digests of the user's code and of the redacted values
    return record
