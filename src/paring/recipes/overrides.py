"""Overrides as people type them, made fit for Hydra's parser, and the limits on interpolation."""

import re
from functools import cache
from itertools import accumulate
from typing import Any

from paring.config.words import quoted
from paring.errors import ParingError
from paring.recipes.hydra_internals import refuse_repeated_keys
from paring.system.files import MAX_DEPTH

_TEXT_KEYS = ("data.root", "weights", "resume", "cache_dir", "prune.sensitivities", "shrink.sensitivities", "start",
              "distill.teacher", "logger.name", "logger.project", "logger.entity", "logger.group",
              "hydra.run.dir", "hydra.sweep.dir", "data.tokenizer")  # fmt: skip
_NOT_TEXT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d[\d_]*)?|true|false|inf|nan", re.IGNORECASE)
_MAX_LOOKUPS = 10_000


def as_meant(key: str, value: str) -> str:
    """The value, quoted where Hydra would refuse a path or take it for a number."""
    if max(accumulate((letter in "[{(") - (letter in "]})") for letter in value), default=0) > MAX_DEPTH:
        raise ParingError(f"{key} is nested more deeply than the limit of {MAX_DEPTH}")
    if "{" in value:
        refuse_repeated_keys(key, value)
    if not re.search(r"^['\"\[{]|\$\{|^\w+\(.*\)$|,", value) and re.search(r"[^\w./:*@+\- ]", value, re.ASCII):
        return quoted(value)
    if key in _TEXT_KEYS and not re.search(r"['\"(\[{]", value):
        choices = value.split(",")
        return ",".join(
            quoted(c) if _NOT_TEXT.fullmatch(c) and not re.fullmatch(r"[1-9]\d*", c) else c for c in choices
        )
    return value


def require_bounded_interpolation(values: dict[str, Any]) -> None:
    """Values that each repeat the one before take exponential time to resolve."""
    active: list[tuple[str, ...]] = []

    @cache
    def lookups(path: tuple[str, ...]) -> int:
        node: Any = values
        for part in path:
            if isinstance(node, str):
                return lookups(path[:-1])
            items = enumerate(node) if isinstance(node, list) else node.items() if isinstance(node, dict) else ()
            node = next((inner for name, inner in items if str(name) == part), None)
        if path in active:
            raise ParingError(f"{'.'.join(path)} is circular: its interpolations lead back to it")
        active.append(path)
        keys = range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
        count = sum(lookups((*path, str(key))) for key in keys)
        for dots, target in re.findall(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}", node) if isinstance(node, str) else ():
            count += 1 + lookups((*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", target)))
        active.pop()
        if count > _MAX_LOOKUPS:
            raise ParingError(f"{'.'.join(path) or 'the config'} is over the limit of {_MAX_LOOKUPS:,} interpolations")
        return count

    lookups(())
