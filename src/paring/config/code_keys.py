"""The keys of a config that name code to import."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

from paring.config.nested import KeyPath
from paring.plugins.registry import METHODS


def names_code(key: str, value: object) -> bool:
    """Return whether the value is an import path, under a key that may hold one."""
    return isinstance(value, str) and key in ("_target_", "target", "score") and bool(re.search(r"\w[.:]\w", value))


def _is_code(path: KeyPath, value: str) -> bool:
    if path[-1] == "score":
        return path[0] in METHODS and names_code("score", value)
    return path[-1] == "_target_" or path in (("task", "decode"), ("task", "loss"))


def code_keys(values: Any, path: KeyPath = ()) -> dict[KeyPath, list[str]]:
    """Return the path of each key that names code to import, with those names. A list counts as one key."""
    if isinstance(values, Mapping) and path != ("plugins",):
        found: dict[KeyPath, list[str]] = {}
        for key, inner in values.items():
            found |= code_keys(inner, (*path, str(key)))
        return found
    names = []
    if path == ("plugins",):
        names = values
    elif path == ("model", "trust_remote_code") and values:
        names = ["true"]
    elif isinstance(values, list):
        for item in values:
            names.extend(chain(*code_keys(item, (*path, "")).values()))
    elif isinstance(values, str) and _is_code(path, values):
        names = [values]
    return {path: names} if names else {}
