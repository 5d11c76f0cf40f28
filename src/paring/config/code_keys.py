"""The keys of a config that name code to import."""

import re
from collections.abc import Mapping
from typing import Any

from paring.plugins.registry import METHODS


def names_code(key: str, value: object) -> bool:
    return isinstance(value, str) and key in ("_target_", "target", "score") and bool(re.search(r"\w[.:]\w", value))


def code_keys(values: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], list[str]]:
    """Each key of a config that names code to import, with those names. A list counts as one key."""
    if path == ("plugins",):
        return {path: values} if values else {}
    if path == ("model", "trust_remote_code"):
        return {path: ["true"]} if values else {}
    if isinstance(values, Mapping):
        return {k: names for key, inner in values.items() for k, names in code_keys(inner, (*path, str(key))).items()}
    if isinstance(values, list):
        names = [name for inner in values for found in code_keys(inner, (*path, "")).values() for name in found]
        return {path: names} if names else {}
    named = path[-1:] == ("_target_",) or (
        path[-1:] == ("score",) and path[0] in METHODS and names_code("score", values)
    )
    named |= path in (("task", "decode"), ("task", "loss"))
    return {path: [values]} if named and isinstance(values, str) else {}
