"""Overrides as people type them, made fit for Hydra's parser, and the limits on interpolation.

For example, Hydra would refuse `data.root=bilder/größe`, and would read `logger.name=007` as the number 7. So both
values are put in quotes. An interpolation is a reference to another key, such as `${data.root}`.
"""

import re
from functools import cache
from itertools import accumulate
from typing import Any

from paring.config.nested import KeyPath, children
from paring.config.words import quoted
from paring.errors import ParingError
from paring.recipes.hydra_internals import refuse_repeated_keys
from paring.system.files import MAX_DEPTH, PlainData

# The keys whose values are always names or paths, even if they look like numbers.
_TEXT_KEYS = ("data.root", "weights", "resume", "cache_dir", "prune.sensitivities", "shrink.sensitivities", "start",
              "distill.teacher", "logger.name", "logger.project", "logger.entity", "logger.group",
              "hydra.run.dir", "hydra.sweep.dir", "data.tokenizer")  # fmt: skip
_NUMBER_OR_BOOLEAN = re.compile(
    r"""
    [-+]? (\d[\d_]*\.?[\d_]* | \.\d[\d_]*)  # a number such as 1_000, 1.5 or .5,
    (e[-+]?\d[\d_]*)?                       # perhaps with an exponent
    | true | false | inf | nan              # or a word that Hydra reads as a boolean or a number
    """,
    re.IGNORECASE | re.VERBOSE,
)
_HYDRA_SYNTAX = re.compile(
    r"""
    ^['"\[{]        # a quoted string, a list or a dict
    | \$\{          # an interpolation
    | ^\w+\(.*\)$   # a function, such as range(1,5)
    | ,             # a sweep over several values
    """,
    re.VERBOSE,
)
_SPECIAL_CHARACTER = re.compile(r"[^\w./:*@+\- ]", re.ASCII)  # Hydra may refuse one of these outside quotes
# Matches `${..a.b}` unless a backslash escapes it. The two groups are the leading dots and the key.
_INTERPOLATION = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_BRACKETS = {"[": 1, "{": 1, "(": 1, "]": -1, "}": -1, ")": -1}  # how each changes the depth of nesting
_MAX_LOOKUPS = 10_000  # the most interpolations that may have to be followed to resolve the config


def _as_text(choice: str) -> str:
    """Quote a name such as `1e3` or `007`, which Hydra would read as a number and so spell differently.

    A plain whole number such as `12` keeps its spelling, and so is left as it is.
    """
    keeps_its_spelling = re.fullmatch(r"[1-9]\d*", choice)
    return quoted(choice) if _NUMBER_OR_BOOLEAN.fullmatch(choice) and not keeps_its_spelling else choice


def as_meant(key: str, value: str) -> str:
    """Return an override's value, quoted if Hydra would otherwise refuse a path or take a name for a number.

    A value that is nested too deeply, or that repeats a key, is refused.
    """
    depths = accumulate(_BRACKETS.get(letter, 0) for letter in value)
    if max(depths, default=0) > MAX_DEPTH:
        raise ParingError(f"{key} is nested more deeply than the limit of {MAX_DEPTH}")
    if "{" in value:
        refuse_repeated_keys(key, value)
    if _SPECIAL_CHARACTER.search(value) and not _HYDRA_SYNTAX.search(value):
        return quoted(value)
    if key in _TEXT_KEYS and not re.search(r"['\"(\[{]", value):  # it has no quotes or brackets of its own
        # Commas separate the choices of a sweep, so each choice is quoted by itself.
        return ",".join(map(_as_text, value.split(",")))
    return value


def require_bounded_interpolation(values: PlainData) -> None:
    """Refuse interpolations that are circular, or that would take too many lookups to resolve.

    With `b: ${a}${a}`, `c: ${b}${b}` and so on, the number of lookups doubles with each key.
    """
    being_resolved: list[KeyPath] = []

    @cache
    def lookups(path: KeyPath) -> int:
        """Return how many interpolations must be followed to resolve the value at `path`."""
        node: Any = values
        for part in path:
            if isinstance(node, str):  # the path goes through an interpolation
                return lookups(path[:-1])
            node = children(node).get(part)
        if path in being_resolved:
            raise ParingError(f"{'.'.join(path)} is circular: its interpolations lead back to it")
        being_resolved.append(path)
        count = sum(lookups((*path, key)) for key in children(node))
        if isinstance(node, str):
            for dots, target in _INTERPOLATION.findall(node):
                # Leading dots make the key relative, and each goes up one level. "a.b[0]" is the path (a, b, 0).
                base = path[: -len(dots)] if dots else ()
                count += 1 + lookups((*base, *re.findall(r"[\w-]+", target)))
        being_resolved.pop()
        if count > _MAX_LOOKUPS:
            raise ParingError(f"{'.'.join(path) or 'the config'} is over the limit of {_MAX_LOOKUPS:,} interpolations")
        return count

    lookups(())  # the empty path is the whole config; this call is made only for the errors that it raises
