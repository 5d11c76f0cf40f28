"""Keeping the text that is passed to users' own code out of everything that a run stores, logs or shows.

Any such text may be a credential, whatever its key is called. Numbers are not redacted, and nor are the keys that the
user lists in the config's `share`. The text is saved in a private file in the cache, outside the run's folder, so that
a run can resume without the user typing it again.

For example, in `{"_target_": "my.Net", "url": "https://...", "depth": 3}` the `url` is redacted, and the rest is not.
There are two layers of hiding. `redact` hides only what is known to be a credential. The functions here call it, and
also hide all other text for users' code. `CHOICES` are the names of the config groups, such as "data" and "prune".
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import get_annotations
from pathlib import Path
from typing import Any

from paring.config.checks import kinds_in, option_schema
from paring.config.nested import children, combined, descendants
from paring.config.schema import CHOICES
from paring.config.words import Overrides, names_in
from paring.plugins.registry import PLUGINS
from paring.reports.redaction import REDACTED, redact, redact_override
from paring.system.files import PlainData

# Matches a `_target_` in a well-known library, which does not count as the user's code.
_LIBRARY = re.compile(r"(torch|torchvision|torchmetrics|timm|paring|lightning\.pytorch\.callbacks)\.")
_SCHEDULER_KEYS = {"interval", "monitor"}  # the scheduler's keys that Paring itself reads
_HARMLESS_VALUE = re.compile(
    r"""
    [\s\[\]]*+                                                # any opening brackets,
    (?:                                                       # and then any number of items, each of which is
        (?: [-+]? (?:\d++\.?\d*+|\.\d++) (?:e[-+]?\d++)?      # a number,
            | true | false | null )                           # a boolean or null,
        (?: [,\s\[\]]++ | $ )                                 # followed by separators or the end;
    )*+
    | \$\{ [^{}]* \}                                          # or else one interpolation, such as ${seed}
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""Matches an override's value that holds only numbers, booleans and nulls, or is one interpolation."""


def _parings_keys(group: str, kind: str | None = None) -> set[str]:
    """Return the keys of a config group that Paring itself reads: for the option `kind`, or for any option."""
    keys = {"kind", "_target_"}
    for name in kinds_in(group):
        if kind is not None and name != kind:
            continue
        plugin = PLUGINS.get(group, {}).get(name)
        if plugin is None:  # an option with a built-in schema, all of whose keys are Paring's
            keys.update(option_schema(group, name).model_fields)
            continue
        # A key that a user's class declares may hold a secret, unless it has a fixed set of choices.
        # `keys()` maps each config key to its dataclass field.
        for key, entry in plugin.options.keys().items():
            declaring_class = next(base for base in plugin.options.__mro__ if entry.name in get_annotations(base))
            if declaring_class.__module__.startswith("paring.") or "Literal" in str(entry.type):
                keys.add(key)
    return keys


def _without_text(value: Any, key: str, share: Sequence[str], *, private: bool) -> Any:
    """Return the value of `key`, with any text that is meant for the user's code redacted.

    `private` says that the whole value goes to the user's code. A key that is listed in `share` is never redacted.
    """
    if key in share:
        return value
    if isinstance(value, list):
        return [_without_text(inner, key, share, private=private) for inner in value]
    if not isinstance(value, dict):
        return REDACTED if private and isinstance(value, str) and value else value
    # A dict's values go to the user's code if its `_target_` is no library's. In a config group without a `_target_`
    # they may too. Either way, the keys that Paring itself reads are exempt.
    if "_target_" in value:
        private = private or not _LIBRARY.match(str(value["_target_"]))
    elif key in CHOICES:
        private = True
    if key in CHOICES:
        exempt_keys = _parings_keys(key, str(value.get("kind", "custom")))
    else:
        exempt_keys = _SCHEDULER_KEYS if key == "scheduler" else set()
    return value | {
        name: _without_text(inner, f"{key}.{name}", share, private=private and name not in exempt_keys)
        for name, inner in value.items()
        if name != "_target_"
    }


def redacted_config(config: PlainData) -> PlainData:
    """Return the config as it may be stored and shown: without credentials, or text for users' code."""
    share = config.get("share") or ()
    return {key: _without_text(value, key, share, private=False) for key, value in redact(config).items()}


def private_texts(config: PlainData) -> list[str]:
    """Return the texts that `redacted_config` hides, longest first, to keep them out of a report's error messages."""
    shown = dict(descendants(redacted_config(config)))  # every nested value, by its path of keys
    texts = {text for path, text in descendants(config) if isinstance(text, str) and shown.get(path, text) != text}
    return sorted(texts, key=len, reverse=True)


def _may_be_private(key: str, value: str) -> bool:
    """Return whether an override may hold text for users' code, when the config is not at hand.

    The chosen options are then unknown, so a key counts as Paring's own if any option of its group has it.
    """
    group, *rest = key.split(".")
    # The value is a dict in which some `_target_` names the user's code, as in `{_target_: my.Net}`.
    if any(not _LIBRARY.match(name) for name in re.findall(r"_target_['\"]?\s*:\s*['\"]?(\S+)", value)):
        return True
    # The key is a top-level one, or a `_target_`. Then only a group's whole dict, as in `data={...}`, may hold text.
    if not rest or rest[-1] == "_target_":
        return group in CHOICES and value.startswith("{")
    if group in CHOICES:  # `transforms` is Paring's own key, but what lies below it goes to the transforms' classes
        return rest[0] not in _parings_keys(group) or (rest[0] == "transforms" and len(rest) > 1)
    return group == "callbacks" or (group == "scheduler" and rest[0] not in _SCHEDULER_KEYS)


def _deepest_value(values: Any, key: str) -> Any:
    """Follow a dotted key through nested dicts, whose keys may be numbers, and stop at the first other value."""
    for part in key.split("."):
        if isinstance(values, dict):
            values = children(values).get(part)
    return values


def redacted_overrides(overrides: Overrides, config: PlainData | None = None) -> list[str]:
    """Return the overrides as they may be stored and shown.

    If the `config` that they lead to is given, an override is redacted exactly when its value is redacted in that
    config. Otherwise each override is judged by itself.
    """
    shared_keys = names_in("share", overrides)  # the keys in an override such as `share=[model.url]`
    with_text = redact(config or {})
    without_text = redacted_config(config or {})

    def is_private(key: str, value: str) -> bool:
        if config is None:
            # Sharing a key also shares the keys below it. The added dots keep `model.url` from matching `model.url2`.
            return _may_be_private(key, value) and not any(f"{key}.".startswith(f"{name}.") for name in shared_keys)
        # An override such as `data=folder` only chooses an option, so it is shown even if that group holds text.
        if "." not in key and not value.startswith("{"):
            return False
        return bool(_deepest_value(with_text, key) != _deepest_value(without_text, key))

    redacted = []
    for override in overrides:
        key, _, value = override.partition("=")
        is_hidden = not _HARMLESS_VALUE.fullmatch(value) and is_private(key.lstrip("+"), value)
        redacted.append(f"{key}={REDACTED}" if is_hidden else redact_override(override))
    return redacted


def redacted_dump(dump: PlainData) -> PlainData:
    """Return what may be shared of Hydra's copy of a multirun's config, which also lists the overrides."""
    redacted = redacted_config(dump)
    with suppress(KeyError, TypeError):  # the dump may lack these parts of Hydra's section
        # A swept value is not in the config, so the overrides are judged both with the config and without.
        overrides = redacted_overrides(dump["hydra"]["overrides"]["task"], dump)
        redacted["hydra"]["overrides"]["task"] = redacted_overrides(overrides)
        redacted["hydra"]["job"].pop("override_dirname", None)  # this repeats the overrides, joined into one string
    return redacted


def _private_file(config: object, name: str) -> Path | None:
    """Return the path of a run's private file, or None if its name or the cache's folder is not valid."""
    cache = children(config).get("cache_dir")  # unlike `config.get`, this allows a stored config that is no dict
    if re.fullmatch(r"[0-9a-f]+", name) and isinstance(cache, str):
        return Path(cache, "private", f"{name}.json")
    return None


def write_private_file(config: PlainData, overrides: Overrides, name: str) -> None:
    """Write the private file called `name`, which only its owner can read.

    Values that are known to be credentials are left out even of this file.
    """
    path = _private_file(config, name)
    if path is None:
        return
    with suppress(OSError):  # a resume then asks for the text
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as stream:
            json.dump({"config": redact(config), "overrides": [*map(redact_override, overrides)]}, stream)


def _kept_if_redacted(shown: Any, kept: Any) -> Any:
    """Return the value `kept` in the private file if the stored value `shown` is redacted, and otherwise `shown`."""
    return kept if isinstance(shown, str) and shown.endswith(REDACTED) else shown


def with_private_text(stored: Mapping[str, Any]) -> PlainData:
    """Return a stored record with its redacted text restored from the private file, if this machine has that file."""
    record = dict(stored)
    if path := _private_file(record.get("config"), str(record.get("private", ""))):
        with suppress(OSError, ValueError):
            record = combined(record, json.loads(path.read_bytes()), _kept_if_redacted)
    return record
