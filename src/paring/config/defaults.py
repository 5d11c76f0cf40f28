"""Where the shipped configs are, and the default values that they hold."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from paring.plugins.registry import PLUGINS
from paring.system.files import read_mapping

_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1]
"""Holds `conf/` and `sweeps/`: the package in a wheel, the repository in a checkout."""
CONF = ROOT / "conf"


@cache
def _file(name: str) -> dict[str, Any]:
    content = read_mapping(CONF / f"{name}.yaml")
    bases = [base for base in content.pop("defaults", []) if "/" in name]
    merged = {key: value for base in bases for key, value in _file(f"{name.partition('/')[0]}/{base}").items()}
    return {**merged, **content}


def plugin_defaults(name: str) -> dict[str, Any] | None:
    """Return the defaults of the plug-in that `group/kind` names: its own, and over them those of its file, if any."""
    group, _, kind = name.partition("/")
    if (method := PLUGINS.get(group, {}).get(kind)) is None:
        return None
    own = _file(name) if (CONF / f"{name}.yaml").exists() else {}
    return copy.deepcopy({"kind": kind, **method.options.defaults(), **own})


def defaults_of(name: str) -> dict[str, Any]:
    """The resolved values of one shipped file, such as `config` or `prune/asp`."""
    if (values := plugin_defaults(name)) is not None:
        return values
    if "/" in name and "${" not in repr(_file(name)):
        return copy.deepcopy(_file(name))
    top = {key: value for key, value in _file("config").items() if key != "hydra"}
    resolved: Any = OmegaConf.to_container(
        OmegaConf.create({**top, "option": _file(name) if "/" in name else {}}), resolve=True
    )
    option: dict[str, Any] = resolved.pop("option")
    return option if "/" in name else resolved
