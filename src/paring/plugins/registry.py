"""The methods that a config can choose. Paring's own register as a user's do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from paring.errors import ParingError, require_choice
from paring.plugins.options import Options

Keywords = Callable[[Mapping[str, Any]], Mapping[str, Any] | None]
GROUPS = ("resize", "shrink", "prune", "quant", "fold", "bn", "ema", "distill")


@dataclass(frozen=True)
class Method:
    """What `group=kind` stands for.

    `callback` is a `CompressionCallback`, or its import path, so that a config can be checked without torch.
    `training` is "needed" if it acts in training only, and "helpful" if a run should train by default.
    `keywords` gives those that follow from the rest of the config, or None where the method has nothing to do.
    `exports` are import paths of what the `paring` namespace offers, besides a callback that is given by its path.
    `rehearsal` are cheap options with which it is tried on one batch before a long run, or None to leave it out then.
    """

    group: str
    kind: str
    options: type[Options]
    callback: str | Callable[..., Any]
    training: Literal["needed", "helpful", "none"] = "helpful"
    keywords: Keywords = lambda config: {}
    exports: tuple[str, ...] = ()
    rehearsal: Mapping[str, Any] | None = None


METHODS: dict[str, dict[str, Method]] = {group: {} for group in GROUPS}


def register(method: Method) -> None:
    """Make `method` a choice of its config group. Name the module that calls this in `plugins`."""
    require_choice("a method's group", method.group, GROUPS)
    earlier = METHODS[method.group].get(method.kind, method)
    if method.kind == "none" or earlier.options.__module__ != method.options.__module__:
        raise ParingError(f"{method.group}={method.kind} is taken; register the method under another name")
    METHODS[method.group][method.kind] = method
