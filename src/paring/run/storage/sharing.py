"""Keeping the text that is given to users' own code out of everything that a run stores, logs or shows.

Any such text may be a credential, whatever its key is called. Numbers, and the keys in `share`, are kept. So that a
run still resumes without it being typed again, the text waits in a private file in the cache, outside the run's folder.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from paring.config.checks import kinds_in, option_schema
from paring.config.schema import CHOICES
from paring.plugins.registry import PLUGINS
from paring.reports.redaction import REDACTED, redact, redact_override

_LIBRARY = re.compile(r"(torch|torchvision|torchmetrics|timm|paring|lightning\.pytorch\.callbacks)\.")
_OWN = {"kind", "_target_"}
_SCHEDULER = {"interval", "monitor"}
_VALUE = r"(?:[-+]?(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|true|false|null)"
_NO_TEXT = re.compile(rf"[\s\[\]]*+(?:{_VALUE}(?:[,\s\[\]]++|$))*+|\$\{{[^{{}}]*\}}", re.IGNORECASE)


def _own_keys(group: str, kind: str | None = None) -> frozenset[str]:
    """Those that Paring itself reads, for one choice of a group or for any."""
    keys = set(_OWN)
    for name in kinds_in(group):
        if kind in (None, name) and name not in PLUGINS.get(group, {}):
            keys |= set(option_schema(group, name).model_fields)
    for name, method in PLUGINS.get(group, {}).items():
        for key, entry in method.options.keys().items() if kind in (None, name) else ():
            declaring = next(c for c in method.options.__mro__ if entry.name in vars(c).get("__annotations__", ()))
            if declaring.__module__.startswith("paring.") or "Literal" in str(entry.type):
                keys.add(key)
    return frozenset(keys)


def _without_text(value: Any, key: str, share: Sequence[str], *, private: bool) -> Any:
    if key in share:
        return value
    if isinstance(value, dict):
        if "_target_" in value:
            private = private or not _LIBRARY.match(str(value["_target_"]))
        group = key if key in CHOICES else None
        own = _own_keys(key, str(value.get("kind", "custom"))) if group else _SCHEDULER if key == "scheduler" else ()
        private = private or (group is not None and "_target_" not in value)
        return {
            name: inner
            if name == "_target_"
            else _without_text(inner, f"{key}.{name}", share, private=private and name not in own)
            for name, inner in value.items()
        }
    if isinstance(value, list):
        return [_without_text(inner, key, share, private=private) for inner in value]
    return REDACTED if private and isinstance(value, str) and value else value


def shared_config(config: Mapping[str, Any]) -> dict[str, Any]:
    share = config.get("share") or ()
    return {key: _without_text(value, key, share, private=False) for key, value in redact(dict(config)).items()}


def private_texts(config: Mapping[str, Any]) -> list[str]:
    """The longest first. They are also kept out of the error messages that a report shows."""

    def found(value: Any, shown: Any) -> Iterator[str]:
        if isinstance(value, dict | list) and type(shown) is type(value):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from found(value[key], shown[key])
        elif isinstance(value, str) and value != shown:
            yield value

    return sorted(set(found(dict(config), shared_config(config))), key=len, reverse=True)


def _may_be_private(key: str, value: str) -> bool:
    """Without a config, a key counts as Paring's own if any choice of its group has it."""
    group, *rest = key.split(".")
    if any(not _LIBRARY.match(name) for name in re.findall(r"_target_['\"]?\s*:\s*['\"]?(\S+)", value)):
        return True
    if not rest or rest[-1] == "_target_":
        return group in CHOICES and value.startswith("{")
    if group in CHOICES:
        return rest[0] not in _own_keys(group) or (rest[0] == "transforms" and len(rest) > 1)
    return group == "callbacks" or (group == "scheduler" and rest[0] not in _SCHEDULER)


def shared_overrides(overrides: Sequence[str], config: Mapping[str, Any] | None = None) -> list[str]:
    """With the `config` that they lead to, exactly those are hidden whose values it hides."""
    pairs = [(override.partition("=")[0], override.partition("=")[2]) for override in overrides]
    share = [name for key, value in pairs if key.lstrip("+") == "share" for name in re.findall(r"[\w.]+", value)]
    sides = () if config is None else (redact(dict(config)), shared_config(config))

    def is_private(key: str, value: str) -> bool:
        if not sides:
            return _may_be_private(key, value) and not any(f"{key}.".startswith(f"{name}.") for name in share)
        found: list[Any] = list(sides)
        for part in key.split("."):
            found = [
                next((v for k, v in side.items() if str(k) == part), None) if isinstance(side, dict) else side
                for side in found
            ]
        return found[0] != found[1] and ("." in key or value.startswith("{"))

    return [
        f"{key}={REDACTED}"
        if not _NO_TEXT.fullmatch(value) and is_private(key.lstrip("+"), value)
        else redact_override(override)
        for override, (key, value) in zip(overrides, pairs, strict=True)
    ]


def shared_dump(dump: Mapping[str, Any]) -> dict[str, Any]:
    """Of the copy of the config that Hydra writes for a multirun, which also lists the overrides."""
    shared = shared_config(dump)
    with suppress(KeyError, TypeError):
        shared["hydra"]["overrides"]["task"] = shared_overrides(
            shared_overrides(dump["hydra"]["overrides"]["task"], dump)
        )
        shared["hydra"]["job"].pop("override_dirname", None)
    return shared


def _private_file(config: Mapping[str, Any], name: str) -> Path | None:
    usable = re.fullmatch(r"[0-9a-f]+", name) and isinstance(config.get("cache_dir"), str)
    return Path(config["cache_dir"], "private", f"{name}.json") if usable else None


def keep_private(config: Mapping[str, Any], overrides: Sequence[str], name: str) -> None:
    """What is known to be a credential is not kept even here."""
    if (path := _private_file(config, name)) is not None:
        with suppress(OSError):  # a resume then asks for the text
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(path, "w", encoding="utf-8", opener=lambda file, flags: os.open(file, flags, 0o600)) as stream:
                json.dump({"config": redact(dict(config)), "overrides": [*map(redact_override, overrides)]}, stream)


def recalled(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A stored record with the text that this machine has kept for it."""

    def filled(shown: Any, kept: Any) -> Any:
        if isinstance(shown, dict) and isinstance(kept, dict):
            return {key: filled(value, kept.get(str(key), value)) for key, value in shown.items()}
        if isinstance(shown, list) and isinstance(kept, list) and len(shown) == len(kept):
            return [*map(filled, shown, kept)]
        return kept if isinstance(shown, str) and shown.endswith(REDACTED) else shown

    if isinstance(stored.get("config"), dict) and (path := _private_file(stored["config"], name)) is not None:
        with suppress(OSError, ValueError):
            return dict(filled(dict(stored), json.loads(path.read_bytes())))
    return dict(stored)
