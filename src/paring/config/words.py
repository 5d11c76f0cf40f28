"""Reading and writing Hydra's overrides, which are words such as `prune=asp`, `+optim.lr=0.1` or `~logger`."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

Overrides = Sequence[str]
"""The `key=value` words of a command line or of a recipe."""

TypedKeys = Collection[str]
"""The groups and keys that the user has set, on the command line or in a file."""


def key_of(override: str) -> str:
    """Return an override's key, without the `+` or `~` by which Hydra adds or removes one."""
    return override.partition("=")[0].lstrip("+~")


def value_of(override: str) -> str:
    return override.partition("=")[2]


def without(overrides: Overrides, *keys: str) -> list[str]:
    """Return the overrides that set none of these keys, in which `*` stands for any text."""
    return [word for word in overrides if not any(fnmatchcase(key_of(word), key) for key in keys)]


def quoted(text: str) -> str:
    """Quote a value for Hydra, in whose grammar only the backslashes before a quotation mark are doubled."""
    doubled = re.sub(r"(\\+)(?='|$)", r"\1\1", text)  # those at the end will come before the closing mark
    return "'" + doubled.replace("'", "\\'") + "'"


def path_override(key: str, path: Path) -> str:
    """Return the override as a user would have to type it. A path with a comma is quoted, or it would be a sweep."""
    return f"{key}={quoted(str(path)) if ',' in str(path) else path}"


def names_in(key: str, overrides: Overrides) -> list[str]:
    """Return the names that these overrides list under `key`, as in `key=[a,b]`."""
    values = (value_of(word) for word in overrides if key_of(word) == key)
    # A name is any run of characters other than brackets, commas, quotation marks and spaces.
    return [name for value in values for name in re.findall(r"[^][,'\" ]+", value)]


def plugins_named(overrides: Overrides) -> list[str]:
    """Return the modules that `plugins=` lists among these overrides."""
    return names_in("plugins", overrides)
