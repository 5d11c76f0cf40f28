"""The command lines that a run prints for its user to type."""

import re
import shlex
from pathlib import Path

from paring.config.validation import Config
from paring.runs.records import Record, flatten
from paring.runs.redaction import REDACTED


def quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def path_override(key: str, path: Path) -> str:
    """As a user would have to type it."""
    return f"{key}={quoted(str(path)) if ',' in str(path) else path}"


def keys_to_repeat(config: Config) -> list[str]:
    """What a file must not supply: code to import, and the credentials that it does not hold."""
    stored = dict(flatten(config))
    return [key for key, value in stored.items() if key.endswith("._target_") or REDACTED in repr(value)]


def resume_command(record: Record, folder: Path) -> str:
    stored = record.stored()["config"]
    values = dict(flatten(stored))
    repeats = [f"{key}={values[key] if key.endswith('._target_') else '...'}" for key in keys_to_repeat(stored)]
    return shlex.join(["paring", record.command, path_override("resume", folder), *repeats])
