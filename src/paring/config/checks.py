"""Building the schemas, which are pydantic models, that check the sections of a config.

In `data=folder`, "data" is a config group, and "folder" is one of its options, also called its kind. An option either
is a YAML file that Paring ships in `conf/`, or is registered as a plug-in with a class of its own options.
"""

from functools import cache
from typing import Literal

from pydantic import ConfigDict, Field

from paring.config.defaults import CONF, defaults_of
from paring.config.schema import SECTIONS, Settings
from paring.plugins.options import Schema, schema_of, strict_schema
from paring.plugins.registry import PLUGINS
from paring.plugins.values import Count, Section

_OTHER_TYPES = {
    "data/text/batch_size": Count,
    "data/given/batch_size": Count,
    "model/torchvision/name": str,
    "model/timm/name": str,
}
"""Types that hold for one option only, by `group/option/key`. They replace the type that the schema declares."""


class Scheduler(Section):
    """Checks the keys of `scheduler` that Paring itself reads. Any others are arguments of the scheduler's class."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")
    interval: Literal["step", "epoch"] = "step"
    monitor: str = "val/loss"


def kinds_in(group: str) -> list[str]:
    """Return the options of a config group: its shipped files, and the plug-ins that are registered so far."""
    files = sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))  # not those that start with "_"
    return list(dict.fromkeys([*files, *PLUGINS.get(group, ())]))  # a plug-in may have a file too, and is listed once


def option_schema(group: str, kind: str) -> Schema:
    """Return the schema of the section that `group=kind` stands for."""
    plugin = PLUGINS.get(group, {}).get(kind)
    if plugin is None:
        return _shipped_schema(group, kind)
    return schema_of(plugin.options)  # type: ignore[arg-type]  # the class is hashable, though mypy thinks not


@cache
def _shipped_schema(group: str, kind: str) -> Schema:
    """Return the schema of an option that is not a plug-in.

    Its keys are those of the option's file in `conf/`, with `_target_`, the import path of the user's own code, first.
    Their types are those that the group's class in `SECTIONS` declares.
    """
    # The first three are keys that the files have but that the classes do not all declare.
    types = {"kind": str, "_target_": str, "metric": str | None, **SECTIONS[group].__annotations__}
    keys = sorted(defaults_of(f"{group}/{kind}"), key=lambda key: key != "_target_")  # False sorts first
    return strict_schema(kind, {key: _OTHER_TYPES.get(f"{group}/{kind}/{key}", types[key]) for key in keys})


@cache
def section_schema(section: type[Settings]) -> Schema:
    """Return the schema of a section that is not a config group, such as `trainer`.

    For `Config` itself, the schema has only the top-level keys that are not sections.
    """
    types = {key: declared for key, declared in section.__annotations__.items() if declared not in SECTIONS.values()}
    return strict_schema(section.__name__, types)
