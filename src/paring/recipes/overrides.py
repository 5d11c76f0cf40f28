"""Overrides as people type them, made fit for Hydra's parser, and the limits on interpolation."""

import re
from functools import cache
from itertools import accumulate
from typing import Any

from paring.config.nested import KeyPath, children
from paring.config.words import quoted
from paring.errors import ParingError
from paring.recipes.hydra_internals import refuse_repeated_keys
from paring.system.files import MAX_DEPTH, PlainData

_TEXT_KEYS = ("data.root", "weights", "resume", "cache_dir", "prune.sensitivities", "shrink.sensitivities", "start",
              "distill.teacher", "logger.name", "logger.project", "logger.entity", "logger.group",
              "hydra.run.dir", "hydra.sweep.dir", "data.tokenizer")  # fmt: skip
_NOT_TEXT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d[\d_]*)?|true|false|inf|nan", re.IGNORECASE)
_HYDRA_SYNTAX = re.compile(r"^['\"\[{]|\$\{|^\w+\(.*\)$|,")  # quotes, a list or dict, an interpolation, a sweep
_UNPARSED_LETTER = re.compile(r"[^\w./:*@+\- ]", re.ASCII)
_INTERPOLATION = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")  # gives the leading dots, and the key
_BRACKETS = {"[": 1, "{": 1, "(": 1, "]": -1, "}": -1, ")": -1}
_MAX_LOOKUPS = 10_000


def _as_text(choice: str) -> str:
    """Quote a name such as `1e3` or `007`, which Hydra would read as a number and so spell differently."""
    return quoted(choice) if _NOT_TEXT.fullmatch(choice) and not re.fullmatch(r"[1-9]\d*", choice) else choice


def as_meant(key: str, value: str) -> str:
    """Return an override's value, quoted if Hydra would otherwise refuse a path or take a name for a number.

    A value that is nested too deeply, or that repeats a key, is refused.
    """
    depths = accumulate(_BRACKETS.get(letter, 0) for letter in value)
    if max(depths, default=0) > MAX_DEPTH:
        raise ParingError(f"{key} is nested more deeply than the limit of {MAX_DEPTH}")
    if "{" in value:
        refuse_repeated_keys(key, value)
    if _UNPARSED_LETTER.search(value) and not _HYDRA_SYNTAX.search(value):
        return quoted(value)
    if key in _TEXT_KEYS and not re.search(r"['\"(\[{]", value):
        return ",".join(map(_as_text, value.split(",")))
    return value


def require_bounded_interpolation(values: PlainData) -> None:
    """Refuse interpolations that are circular, or that each repeat the one before and so take exponential time."""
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
                base = path[: -len(dots)] if dots else ()
                count += 1 + lookups((*base, *re.findall(r"[\w-]+", target)))
        being_resolved.pop()
        if count > _MAX_LOOKUPS:
            raise ParingError(f"{'.'.join(path) or 'the config'} is over the limit of {_MAX_LOOKUPS:,} interpolations")
        return count

    lookups(())
