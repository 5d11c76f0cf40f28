"""The pydantic model that checks each section of a config."""

from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from paring.config.defaults import CONF, defaults_of
from paring.config.schema import SECTIONS, Config, Settings
from paring.plugins.options import schema_of
from paring.plugins.registry import PLUGINS
from paring.plugins.values import Count, Section

_OTHER_TYPES: dict[str, dict[str, Any]] = {
    "data/text": {"batch_size": Count},
    "data/given": {"batch_size": Count},
    "model/torchvision": {"name": str},
    "model/timm": {"name": str},
}
"""The keys that have another type for one option than for the others of their group."""


class Scheduler(Section):
    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")
    interval: Literal["step", "epoch"] = "step"
    monitor: str = "val/loss"


def kinds_in(group: str) -> list[str]:
    """Return the options of a config group: its shipped files, and the plug-ins that are registered so far."""
    files = sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))
    return list(dict.fromkeys([*files, *PLUGINS.get(group, ())]))


def option_schema(group: str, kind: str) -> type[BaseModel]:
    """Return the model of the section that `group=kind` stands for."""
    plugin = PLUGINS.get(group, {}).get(kind)
    if plugin is None:
        return _shipped_schema(group, kind)
    return schema_of(plugin.options, strict=True)


@cache
def _shipped_schema(group: str, kind: str) -> type[BaseModel]:
    """Return the model of an option that has the keys of its file. One with a `_target_` takes any further keys."""
    types = {"kind": str, "metric": str | None, **SECTIONS[group].__annotations__}
    types |= _OTHER_TYPES.get(f"{group}/{kind}", {})
    keys = defaults_of(f"{group}/{kind}")
    declared: dict[str, Any] = {key: (types[key], ...) for key in keys if key != "_target_"}
    if "_target_" not in keys:
        return create_model(kind, __base__=Section, **declared)
    settings = Section.model_config | ConfigDict(extra="allow")
    return create_model(kind, __config__=settings, target=(str, Field(alias="_target_")), **declared)


@cache
def section_schema(section: type[Settings]) -> type[BaseModel]:
    """Return the model of a section that is no group's. For `Config`, it has the keys of the top level."""
    inner = SECTIONS if section is Config else {}
    declared: dict[str, Any] = {key: (kind, ...) for key, kind in section.__annotations__.items() if key not in inner}
    return create_model(section.__name__, __base__=Section, **declared)
