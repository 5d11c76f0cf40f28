"""Finding the YAML configs that Paring ships, and reading the default values in them without Hydra."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from paring.plugins.registry import PLUGINS
from paring.system.files import PlainData, read_mapping

_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1]
"""Holds `conf/` and `sweeps/`: the package in a wheel, the repository in a checkout."""
CONF = ROOT / "conf"


@cache
def _read_config(name: str) -> PlainData:
    """Read a shipped config file, such as `config` or `prune/asp`.

    In Hydra's words, `prune` is a group and `asp` is one of its options. An option inherits the values of the options
    in its `defaults` list.
    """
    content = read_mapping(CONF / f"{name}.yaml")
    bases = content.pop("defaults", [])
    group, _, option = name.partition("/")
    values: PlainData = {}
    if option:  # the main config's `defaults` list chooses the groups' options, and is not merged in
        for base in bases:
            values |= _read_config(f"{group}/{base}")
    return values | content


def plugin_defaults(name: str) -> PlainData | None:
    """Return the defaults of the plug-in that `group/kind` names, or None if there is no such plug-in.

    A plug-in is a registered method or task. The result has the defaults of its class of options, overridden by its
    file in `conf/` if it has one.
    """
    group, _, kind = name.partition("/")
    plugin = PLUGINS.get(group, {}).get(kind)
    if plugin is None:
        return None
    from_file = _read_config(name) if (CONF / f"{name}.yaml").exists() else {}
    return copy.deepcopy({"kind": kind, **plugin.options.defaults(), **from_file})


def _resolved(values: PlainData) -> Any:
    """Resolve interpolations in the main config, with `values` added to it."""
    # The section `hydra` is left out, since its interpolations can be resolved only within a Hydra run.
    main = {key: value for key, value in _read_config("config").items() if key != "hydra"}
    return OmegaConf.to_container(OmegaConf.create(main | values), resolve=True)


def defaults_of(name: str) -> PlainData:
    """Return the resolved values of one shipped file, such as `config` or `prune/asp`."""
    if name == "config":
        return dict(_resolved({}))
    if values := plugin_defaults(name):
        return values
    # An interpolation may refer to a key of the main config. So the file is put into that config under the made-up key
    # "option", resolved there, and taken out again.
    if "${" in repr(_read_config(name)):
        return dict(_resolved({"option": _read_config(name)})["option"])
    return copy.deepcopy(_read_config(name))  # a copy, since `_read_config` caches its result
