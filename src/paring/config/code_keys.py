"""Finding the keys of a config that name code to import, such as `model._target_`.

A stored config must never choose code to run, so the user has to give these keys again. A key's path is the tuple of
the nested keys that lead to it, such as ("model", "_target_").
"""

import re
from typing import Any

from paring.config.nested import KeyPath, descendants, leaves
from paring.plugins.registry import METHODS
from paring.system.files import PlainData


def names_code(key: str, value: object) -> bool:
    """Return whether the value is an import path such as `my.module.fn` or `my:fn`, under a key that may hold one."""
    return isinstance(value, str) and key in ("_target_", "target", "score") and bool(re.search(r"\w[.:]\w", value))


def _is_code(path: KeyPath, value: str) -> bool:
    """Return whether the string at this path of a config names code to import."""
    if path[-1] == "score":  # a method's score is a built-in one, as in `prune.score=obs`, or the user's function
        return path[0] in METHODS and names_code("score", value)
    return path[-1] == "_target_" or path in (("task", "decode"), ("task", "loss"))


def _code_at(path: KeyPath, value: Any) -> list[str]:
    """Return the names of the code that one key's value would import."""
    if path == ("plugins",):
        return value or []  # the modules to import
    if path == ("model", "trust_remote_code") and value:
        return ["true"]  # the model's own code has no name here, so the key's value stands for it
    # The value may be a list, such as `data.transforms`, with a `_target_` at any depth.
    return [
        text for inner_path, text in descendants(value, path) if isinstance(text, str) and _is_code(inner_path, text)
    ]


def code_keys(values: PlainData) -> dict[KeyPath, list[str]]:
    """Return the path of each key that names code to import, with those names. A list counts as one key."""
    return {path: names for path, value in leaves(values) if (names := _code_at(path, value))}
