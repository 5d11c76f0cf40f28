"""Where the shipped configs are, and the default values that they hold."""

import copy
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from paring import methods as _registered  # noqa: F401
from paring.migrations import FIRST_DEFAULTS
from paring.plugins.registry import METHODS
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


def method_defaults(name: str) -> dict[str, Any] | None:
    """Of the method that `group/kind` names: the library's, under those of its file, which it need not have."""
    group, _, kind = name.partition("/")
    if (method := METHODS.get(group, {}).get(kind)) is None:
        return None
    own = _file(name) if (CONF / f"{name}.yaml").exists() else {}
    return copy.deepcopy({"kind": kind, **method.options.defaults(), **own})


def defaults_of(name: str) -> dict[str, Any]:
    """The resolved values of one shipped file, such as `config` or `prune/asp`."""
    if (values := method_defaults(name)) is not None:
        return values
    if "/" in name and "${" not in repr(_file(name)):
        return copy.deepcopy(_file(name))
    top = {key: value for key, value in _file("config").items() if key != "hydra"}
    resolved: Any = OmegaConf.to_container(
        OmegaConf.create({**top, "option": _file(name) if "/" in name else {}}), resolve=True
    )
    option: dict[str, Any] = resolved.pop("option")
    return option if "/" in name else resolved


def with_first_defaults(
    config: Mapping[str, Any], former: Mapping[str, Mapping[str, Any]] = FIRST_DEFAULTS
) -> dict[str, Any]:
    """A stored config, with those of the keys that it lacks and that its options have."""
    result = dict(config)
    for group, values in former.items():
        if isinstance(section := config.get(group), dict) and (CONF / group / f"{section.get('kind')}.yaml").is_file():
            today = defaults_of(f"{group}/{section['kind']}")
            result[group] = {key: value for key, value in values.items() if key in today} | section
    return result
