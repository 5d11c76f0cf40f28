"""Overrides as they are typed."""

import re
from collections.abc import Iterable
from pathlib import Path


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    """Quote a value for Hydra, in whose grammar only the backslashes before a quotation mark are doubled."""
    doubled = re.sub(r"(\\+)(?='|$)", r"\1\1", text)
    return "'" + doubled.replace("'", "\\'") + "'"


def path_override(key: str, path: Path) -> str:
    """Return the override as a user would have to type it, since a comma starts a sweep."""
    return f"{key}={quoted(str(path)) if ',' in str(path) else path}"


def plugins_named(overrides: Iterable[str]) -> list[str]:
    """Return the modules that `plugins=` lists among these overrides."""
    values = (word.partition("=")[2] for word in overrides if "=" in word and key_of(word) == "plugins")
    return [name for value in values for name in re.findall(r"[^][,'\" ]+", value)]
