"""Keeping credentials out of everything that a run stores or logs."""

import os
import re
from typing import Any

REDACTED = "REDACTED"
_SECRET = r"(?:api_?key|access_?key|secret_?key|private_?key|token|secret|passw(?:or)?d|credentials?|authorization)"
_SECRET_NAME = re.compile(rf"(?:^|[._-]){_SECRET}$", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""(\b\w*?(?<![a-z])(?:{_SECRET}|sig|signature)(?:=|:\s*))('[^']*'|"[^"]*"|[^\s,&}}'"]+)""",
    re.IGNORECASE,
)
_USER_INFO = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_HARMLESS = ("true", "false", "null", "none")  # as in timm's class_token=false


def redact_text(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, REDACTED)
    text = _ASSIGNMENT.sub(lambda m: m[0] if m[2].lower() in _HARMLESS or "${" in m[2] else m[1] + REDACTED, text)
    return _USER_INFO.sub(REDACTED, text)


def redact_override(override: str) -> str:
    key, _, value = override.partition("=")
    secret = any(_SECRET_NAME.search(part) for part in key.lstrip("+").split("."))
    hidden = secret and value.lower() not in _HARMLESS and "${" not in value
    return f"{key}={REDACTED}" if hidden else redact_text(override)


def redact(value: Any, name: str = "") -> Any:
    """A copy of plain data without values of secret-sounding keys or variables, or passwords in URLs."""
    if _SECRET_NAME.search(name) and value is not None and not isinstance(value, bool):
        return REDACTED
    if isinstance(value, dict):
        return {key: redact(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact(inner) for inner in value]
    if isinstance(value, str):
        return redact_override(value) if re.match(r"[+\w.]+=", value) else redact_text(value)
    return value
