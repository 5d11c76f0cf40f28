"""From the command line to a config, through Hydra."""

import hashlib
import os
import re
import sys
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from paring.cli.hydra_internals import Hydra, keys_in_own_files, new_hydra
from paring.cli.overrides import as_meant, require_bounded_interpolation
from paring.config.defaults import CONF, defaults_of
from paring.config.language import give_defaults
from paring.config.schema import Config, choice_in
from paring.config.validation import import_plugins, named_paths, validate
from paring.errors import ParingError, ParingWarning, not_among
from paring.runs.commands import paths_to_repeat, value_at
from paring.runs.folder import RunFolder
from paring.runs.records import Record, is_free, key_of
from paring.runs.redaction import redact_override, secret_digest
from paring.runs.terminal import say


@dataclass
class Request:
    command: str
    overrides: list[str]
    config_dir: str | None = None
    config_name: str | None = None

    @property
    def flags(self) -> list[str]:
        folder = [] if self.config_dir is None else ["--config-dir", str(Path(self.config_dir).absolute())]
        return folder + ([] if self.config_name is None else ["--config-name", self.config_name])


def job_folder_name(overrides: Sequence[str]) -> str:
    """The same for the same recipe, whatever its place in a sweep, and with no `=`, which Hydra cannot parse."""
    named = [o for o in overrides if not is_free(key_of(o)) or key_of(o).startswith(("export.", "threads"))]
    recipe = sorted(redact_override(override.lstrip("+")) for override in named)
    shown = sorted(recipe, key=lambda override: not override.startswith(("prune", "quant", "seed")))
    words = [re.sub(r"^[^=]*\.", "", override) for override in shown if "/" not in override]
    readable = "_".join(re.sub(r"[^\w.]+", "-", word, flags=re.ASCII).strip("-") for word in words)
    if hidden := sorted(o.lstrip("+") for o in named if redact_override(o) != o):
        recipe.append(secret_digest(hidden))
    return f"{readable[:56]}_{hashlib.sha256(ascii(recipe).encode()).hexdigest()[:6]}".lstrip("_.")


def _import_plugins(request: Request) -> None:
    """Those on the command line, whose methods the other overrides may choose."""
    for override in (override for override in request.overrides if key_of(override) == "plugins"):
        import_plugins(re.findall(r"[^][,'\" ]+", override.partition("=")[2]))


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
    setbase("1.3")
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    OmegaConf.register_new_resolver("paring_stamp", lambda: stamp, replace=True)
    OmegaConf.register_new_resolver("paring_job", job_folder_name, replace=True)
    GlobalHydra.instance().clear()
    try:
        folder = _own_folder(request)
        _import_plugins(request)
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
        GlobalHydra.instance().clear()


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
    return [_for_hydra(hydra, override) for override in overrides]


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


def _give_language_defaults(values: dict[str, Any], request: Request, overrides: Sequence[str]) -> None:
    if isinstance(values.get("data"), dict) and values["data"].get("kind") == "text":
        hydra, own = GlobalHydra.instance().hydra, [o for o in overrides if not key_of(o).startswith("hydra")]
        hydra = hydra or new_hydra(_own_folder(request), own_main=bool(request.config_name))  # in a launcher's worker
        filed = keys_in_own_files(hydra, request.config_name or "config", prepared(hydra, own))
        give_defaults(values, {*filed, *map(key_of, overrides)})


def config_for(request: Request) -> Config:
    """The checked config of a request that starts no run."""
    with hydra_for(request) as hydra:
        _give_language_defaults(values := plain_values(compose(hydra, request)), request, request.overrides)
        return validate(values)


def _inherit(values: dict[str, Any], overrides: Sequence[str], choices: Mapping[str, Any]) -> dict[str, Any]:
    """Give `values` the model, data, task and quantization of the run in `start`, unless the user has chosen them.

    Returns that run's choices for them.
    """
    source = Path(values["start"]).expanduser()
    folder = next((path for path in (source, source.parent.parent) if RunFolder(path).record_file.is_file()), None)
    if folder is None or (earlier := RunFolder(folder).record()) is None:
        return {}
    typed, taken = {key_of(override) for override in overrides}, {}
    usuals = {"model": "small_cnn", "data": "fashion_mini", "task": "auto", "quant": "none", "fold": "auto"}
    for group, usual in usuals.items():
        if group in typed or choices.get(group) != usual:
            continue
        defaults = defaults_of(f"{group}/{usual}")
        own = {k: v for k, v in values[group].items() if v != defaults.get(k, MISSING) or f"{group}.{k}" in typed}
        repeats = paths_to_repeat({group: choice_in(earlier.config, group)})
        if missing := [
            f"{'.'.join(path)}={shown}" for path, shown in repeats.items() if value_at(own, path[1:]) in (None, False)
        ]:
            words = " ".join(missing)
            raise ParingError(
                f"a stored run never supplies code to import, or credentials. If you trust it, add: {words}"
            )
        values[group], taken[group] = {**choice_in(earlier.config, group), **own}, earlier.choices.get(group)
    if kinds := [
        f"{group}={values[group]['kind']}" for group in taken if (group, values[group]["kind"]) != ("task", "auto")
    ]:
        say(f"From {source}, unless you choose them on the command line: {' '.join(kinds)}")
    return taken


def _settle_head(config: Config, typed: Collection[str]) -> None:
    """A baseline that the user has asked for is trained, and by default it gets a new head."""
    model, baseline = config["model"], config["baseline"]
    asked = "baseline.epochs" in typed or baseline["epochs"] != defaults_of("config")["baseline"]["epochs"]
    if model["kind"] != "custom" and model.get("head") == "auto" and asked and baseline["epochs"]:
        model["head"] = "new"
    if model["kind"] != "custom" and model.get("head") == "keep" and not asked:
        baseline["epochs"] = 0


def _settle_rate(config: Config, typed: Collection[str]) -> None:
    """A pretrained transformer forgets at the usual rate."""
    usual = config["optim"]["kind"] == "adamw" and config["optim"]["lr"] == defaults_of("optim/adamw")["lr"]
    if config["model"]["kind"] == "hf" and config["model"]["pretrained"] and usual and "optim.lr" not in typed:
        config["optim"]["lr"] = 3e-5


def record_of(request: Request, composed: DictConfig, settings: Any) -> Record:
    """`settings` is the `hydra` part of the config."""
    overrides = [override.removeprefix("++") for override in settings.overrides.task]
    choices = {group: choice for group, choice in settings.runtime.choices.items() if "/" not in group}
    values = plain_values(composed)
    if isinstance(values.get("start"), str):
        choices |= _inherit(values, overrides, choices)
    _give_language_defaults(values, request, overrides)
    config, files = validate(values), {}
    _settle_head(config, typed := set(map(key_of, overrides)))
    _settle_rate(config, typed)
    for key, path in named_paths(config).items():
        if path.is_file():
            with path.open("rb") as stream:
                files[key] = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    record = Record(request.command, config, overrides, request.flags, choices, files=files)
    record.identify()
    return record
