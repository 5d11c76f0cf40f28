"""From the command line to a config, through Hydra."""

import hashlib
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any, cast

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
from paring.config.schema import Config, PluginConfig, plain_data
from paring.config.validation import checked_sections, import_plugins, named_paths, require_files, validate
from paring.config.words import key_of, plugins_named
from paring.errors import ParingError, ParingWarning, not_among
from paring.plugins.registry import TARGETS
from paring.plugins.task import Task
from paring.recipes.hydra_internals import Hydra, keys_in_own_files, new_hydra, parsed_overrides
from paring.recipes.overrides import as_meant, require_bounded_interpolation
from paring.reports.redaction import redact_override, secret_digest
from paring.reports.terminal import say
from paring.run.storage.commands import paths_to_repeat, value_at
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record, is_free
from paring.run.storage.sharing import shared_overrides


@dataclass
class Request:
    command: str
    overrides: list[str]
    config_dir: str | None = None
    config_name: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    """Digests of what the run uses and no key names."""
    measured: Callable[[Config], Mapping[str, str]] | None = None
    """Gives more such digests, which need the run's data."""
    find_task: Callable[[Config], Task] | None = None
    """Tells what `task=auto` stands for, where the config does not name the model and the data."""
    found_tasks: dict[str, str] = field(default_factory=dict)
    """What it has stood for so far, by the model and the data. The jobs of a sweep or a search mostly share those."""

    @property
    def flags(self) -> list[str]:
        folder = [] if self.config_dir is None else ["--config-dir", str(Path(self.config_dir).absolute())]
        return folder + ([] if self.config_name is None else ["--config-name", self.config_name])


def job_folder_name(overrides: Sequence[str], sweep: str | None = None) -> str:
    """The same for the same recipe, whatever its place in a sweep, and with no `=`, which Hydra cannot parse.

    A job that the folder `sweep` holds already keeps its name.
    """
    named = [o for o in overrides if not is_free(key_of(o)) or key_of(o).startswith(("export.", "threads"))]
    recipe = sorted(redact_override(override.lstrip("+")) for override in named)
    shown = [o.lstrip("+") for o, own in zip(shared_overrides(overrides), overrides, strict=True) if own in named]
    shown.sort(key=lambda override: (not override.startswith(("prune", "quant", "seed")), override))
    words = [re.sub(r"^[^=]*\.", "", override) for override in shown if "/" not in override]
    readable = "_".join(re.sub(r"[^\w.]+", "-", word, flags=re.ASCII).strip("-") for word in words)
    if hidden := sorted(o.lstrip("+") for o in named if redact_override(o) != o):
        recipe.append(secret_digest(hidden))
    digest = hashlib.sha256(ascii(recipe).encode()).hexdigest()[:6]
    earlier = [] if sweep is None else sorted(Path(sweep).glob(f"*_{digest}/run.json"))
    return earlier[0].parent.name if earlier else f"{readable[:56]}_{digest}".lstrip("_.")


def make_importable(request: Request) -> None:
    """The Python files beside the user's configs."""
    if request.config_dir is not None:
        folder = Path(request.config_dir).expanduser().absolute()
        homes = dict.fromkeys([folder, *sorted(path.parent for path in folder.glob("*/*.y*ml"))])
        sys.path += [str(home) for home in homes if str(home) not in sys.path and any(home.glob("*.py"))]


def _own_folder(request: Request) -> Path | None:
    if request.config_dir is None:
        return None
    if not (folder := Path(request.config_dir).expanduser().absolute()).is_dir():
        raise ParingError(f"--config-dir {folder} is not a folder")
    if not request.config_name and any(folder.glob("config.y*ml")):
        message = f"the config file in {folder} is not used; to make it the main config, add --config-name config"
        warnings.warn(message, ParingWarning, stacklevel=1)
    make_importable(request)
    return folder


@contextmanager
def hydra_for(request: Request) -> Iterator[Hydra]:
    """Hydra without `@hydra.main`, which makes folders before a config is checked, and prints tracebacks."""
    callers, callers_config = (
        GlobalHydra.instance().hydra,
        HydraConfig.instance().cfg,
    )  # of a script that calls compress
    setbase("1.3")
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    OmegaConf.register_new_resolver("paring_stamp", lambda: stamp, replace=True)
    OmegaConf.register_new_resolver("paring_job", job_folder_name, replace=True)
    GlobalHydra.instance().clear()
    try:
        folder = _own_folder(request)
        import_plugins(plugins_named(request.overrides))  # the other overrides may choose what they register
        yield new_hydra(folder, own_main=bool(request.config_name))
    except RecursionError:
        raise ParingError("the config is circular or too deep: see its defaults lists and interpolations") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        text = str(error).partition("\nConfig search path")[0].partition("\nSee https")[0].strip()
        if re.match(r"In '(experiment|sweeps)/.*Could not override '\w+@", text):
            text += "\nThe file's first line must be `# @package _global_`."
        hint = "\nQuote a value that holds spaces, commas or =, as in \"data.root='my, images'\"."
        raise ParingError((text or str(error.__cause__)) + hint * ("Parse" in type(error).__name__)) from error
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = callers, callers_config


def _for_hydra(hydra: Hydra, override: str) -> str:
    """Let any key through to the schema, whose messages are better, and any path through the parser."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals and not key.startswith("~"):
        raise ParingError(f"{override!r} is not an override; write KEY=VALUE, with no spaces around the =")
    if key.startswith("~"):
        return override
    if "." not in name and (
        options := [o for o in hydra.config_loader.get_group_options(name) if not o.startswith("_")]
    ):
        for choice in value.split(",") if re.fullmatch(r"[\w,-]+", value) else ():
            if choice not in options:
                raise ParingError(not_among(f"{name}={choice} is not an option", choice, options))
        shipped = (CONF / name).is_dir() or name == "sweeps"
        return f"{name}={value}" if shipped else override
    value = as_meant(name, value)
    return f"{key}={value}" if name.startswith("hydra") else f"++{name}={value}"


def prepared(hydra: Hydra, overrides: Sequence[str]) -> list[str]:
    targets = (target for name, target in TARGETS.items() if f"target={name}" in overrides)
    implied = [word for target in targets for word in target.implies if key_of(word) not in map(key_of, overrides)]
    return [_for_hydra(hydra, override) for override in (*implied, *overrides)]


def compose(hydra: Hydra, request: Request, *, multirun: bool = False) -> DictConfig:
    mode, overrides = RunMode.MULTIRUN if multirun else RunMode.RUN, prepared(hydra, request.overrides)
    try:
        return hydra.compose_config(request.config_name or "config", overrides, mode)
    except ParingError:
        raise
    except (ValueError, TypeError) as error:
        raise ParingError(f"cannot apply the overrides: {str(error).partition(chr(10))[0]}") from error


def plain_values(composed: DictConfig) -> dict[str, Any]:
    unresolved: Any = OmegaConf.to_container(composed)
    require_bounded_interpolation({key: value for key, value in unresolved.items() if key != "hydra"})
    try:
        values = {str(key): composed[key] for key in composed if key != "hydra"}
        return {
            key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(value)
            else value
            for key, value in values.items()
        }
    except OmegaConfBaseException as error:
        raise ParingError(str(error).partition("\n")[0]) from error


def typed_keys(request: Request, overrides: Sequence[str]) -> set[str]:
    """The groups and keys that the user has set: on the command line, in their own files or in an experiment."""
    typed, own = set(map(key_of, overrides)), [o for o in overrides if not key_of(o).startswith("hydra")]
    for override in parsed_overrides([o for o in own if "." not in key_of(o) and o.partition("=")[2].startswith("{")]):
        typed |= {f"{override.key_or_group}.{key}" for key in cast(dict[str, Any], override.value())}
    if request.config_dir is not None or typed & {"experiment", "sweeps"}:
        hydra = GlobalHydra.instance().hydra  # which a launcher's worker lacks
        hydra = hydra or new_hydra(_own_folder(request), own_main=bool(request.config_name))
        typed |= keys_in_own_files(hydra, request.config_name or "config", prepared(hydra, own))
    return typed


def _task_name(request: Request, config: Config) -> str:
    """Return the task that `auto` stands for. Unless it is evident, that takes a look at the model and the data."""
    if (evident := evident_task(config)) is not None:
        return evident.name
    key = repr([config.model, config.data, config.task, config.weights])
    if key not in request.found_tasks:
        from paring.tasks.choice import task_for  # which loads torch

        require_files(config)
        request.found_tasks[key] = (request.find_task or task_for)(config).name
    return request.found_tasks[key]


def _with_task(request: Request, values: dict[str, Any]) -> dict[str, Any]:
    """Return the composed values with their task resolved. This comes before the defaults, which follow from it."""
    task = values.get("task") or "auto"
    if (task.get("kind") if isinstance(task, dict) else task) != "auto":
        return values
    config = checked_sections(with_defaults(values, ()))
    return values | {"task": defaults_of(f"task/{_task_name(request, config)}") | _set_metric(config)}


def _set_metric(config: Config) -> dict[str, str]:
    return {} if config.task.metric is None else {"metric": config.task.metric}


def config_for(request: Request) -> Config:
    """Return the checked config of a request that starts no run. Its task may still be `auto`."""
    with hydra_for(request) as hydra:
        return validate(with_defaults(plain_values(compose(hydra, request)), typed_keys(request, request.overrides)))


def show_config(hydra: Hydra, request: Request, part: str, *, resolve: bool) -> None:
    """`--cfg`. The job's part is the config that would run, and it runs the same when given back as a file."""
    if part != "job":
        hydra.show_cfg(request.config_name or "config", prepared(hydra, request.overrides), part, None, resolve)
        return
    composed, typed = compose(hydra, request), typed_keys(request, request.overrides)
    values = plain_values(composed)
    if isinstance(values.get("start"), str):
        typed |= _inherit(values, typed, composed.hydra.runtime.choices, quiet=True)[1]
    asked = "baseline.epochs" in typed and values["baseline"].get("epochs") is not None
    with suppress(ParingError):  # an incomplete config is shown too, since this is how its keys are looked up
        values = _with_task(request, values)
    values = with_defaults(values, typed)
    with suppress(ParingError):
        values = validate(values)
    values = plain_data(values)
    if values["model"].get("head") == "auto" and not asked and values["baseline"]["epochs"]:
        values["baseline"]["epochs"] = None  # a number would ask for a baseline, and so for a new head
    print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")


def _inherit(
    values: dict[str, Any], typed: Collection[str], choices: Mapping[str, Any], *, quiet: bool = False
) -> tuple[dict[str, Any], set[str]]:
    """Give `values` the model, data, task and quantization of the run in `start`, unless the user has chosen them.

    Returns that run's choices for them, and their keys.
    """
    source = Path(values["start"]).expanduser()
    folder = next((path for path in (source, source.parent.parent) if RunFolder(path).record_file.is_file()), None)
    if folder is None or (earlier := RunFolder(folder).record()) is None:
        return {}, set()
    taken = {}
    usuals = {"model": "small_cnn", "data": "fashion_mini", "task": "auto", "quant": "none", "fold": "auto"}
    for group, usual in usuals.items():
        if group in typed or choices.get(group) != usual:
            continue
        if group == "task" and earlier.choices.get("task") == "auto":  # which other data may resolve otherwise
            earlier.config.task = PluginConfig(kind="auto", metric=earlier.config.task.metric)
        defaults = defaults_of(f"{group}/{usual}")
        own = {k: v for k, v in values[group].items() if v != defaults.get(k, MISSING) or f"{group}.{k}" in typed}
        repeats = paths_to_repeat({group: earlier.config.choice(group)})
        if missing := [
            f"{'.'.join(path)}={shown}" for path, shown in repeats.items() if value_at(own, path[1:]) in (None, False)
        ]:
            words = " ".join(missing)
            raise ParingError(
                f"a stored run never supplies code to import, or credentials. If you trust it, add: {words}"
            )
        values[group], taken[group] = {**earlier.config.choice(group), **own}, earlier.choices.get(group)
    kinds = [
        f"{group}={values[group]['kind']}" for group in taken if (group, values[group]["kind"]) != ("task", "auto")
    ]
    if kinds and not quiet:
        say(f"From {source}, unless you choose them on the command line: {' '.join(kinds)}")
    return taken, {f"{group}.{key}" for group in taken for key in values[group]}


def record_of(request: Request, composed: DictConfig, settings: Any, *, among_others: bool = False) -> Record:
    """`settings` is the `hydra` part of the config. `among_others` is for a job of a sweep or a search."""
    overrides = [override.removeprefix("++") for override in settings.overrides.task]
    choices = {group: choice for group, choice in settings.runtime.choices.items() if "/" not in group}
    values, typed, inherited = plain_values(composed), typed_keys(request, overrides), set[str]()
    if isinstance(values.get("start"), str):
        taken, inherited = _inherit(values, typed, choices, quiet=among_others)
        choices |= taken
    config = validate(with_defaults(_with_task(request, values), typed | inherited))
    files = dict(request.files)
    try:
        idle = idle_keys(
            config, typed, among_others=among_others or request.command != "train" or "WANDB_SWEEP_ID" in os.environ
        )
    except ParingError:
        if code_keys(config):  # a mistake in a part of the user's is named first
            from paring.run.parts import try_parts

            try_parts(config)
        raise
    if request.command == "train":  # so that the job's own command is not refused
        overrides = [override for override in overrides if key_of(override) not in idle]
    for key, path in named_paths(config).items():
        if path.is_file():
            with path.open("rb") as stream:
                files[key] = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    if request.measured is not None:
        files |= request.measured(config)
    record = Record(request.command, config, overrides, request.flags, choices, files=files)
    record.identify()
    return record
