"""Keeping credentials out of everything that a run stores or logs. No run or cache entry is identified by that."""

import hashlib
import json
import os
import re
from typing import Any

REDACTED = "REDACTED"
_SECRET = (
    r"(?:(?:api|access|secret|private|account)_?key|token|secret|pass(?:w(?:or)?d|phrase)|pwd|credentials?"
    r"|authorization)"
)
_SECRET_NAME = re.compile(rf"(?:^|[._-]|(?-i:(?<=[a-z])(?=[A-Z])))(?:{_SECRET}|auth|(?<=db_)pass)$", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""(\b\w*?(?<![a-z])(?:{_SECRET}|sig|signature)(?:=|:\s*))('[^']*'|"[^"]*"|[^\s,;&}}'"]+)""",
    re.IGNORECASE,
)
_USER_INFO = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_VOCABULARY = re.compile(  # tokens of a model or of a text, which unlock nothing
    r"(?:^|[._-])(?:pool(?:ing)?|class|cls|dist|reg|eos|bos|pad|sep|mask|unk|blank|start|end|stop|special|image|query"
    r"|first|last|per)[_-]token\W*$",
    re.IGNORECASE,
)
_HARMLESS = ("true", "false", "null", "none")  # as in timm's class_token=false


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _VOCABULARY.search(name)


def _hidden(assignment: re.Match[str]) -> str:
    name, value = assignment.groups()
    return assignment[0] if value.lower() in _HARMLESS or "${" in value or _VOCABULARY.search(name) else name + REDACTED


def secret_digest(values: object) -> str:
    """Tells redacted values apart, and is too slow to guess them from."""
    text = json.dumps(values, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", text, b"paring", 200_000).hex()[:8]


def redact_text(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _names_a_secret(name) and not name.endswith("PWD"):  # which is the working folder
            text = text.replace(value, REDACTED)
    text = _ASSIGNMENT.sub(_hidden, text)
    return _USER_INFO.sub(REDACTED, text)


def redact_override(override: str) -> str:
    key, _, value = override.partition("=")
    secret = any(_names_a_secret(part) for part in key.lstrip("+").split("."))
    hidden = secret and value.lower() not in _HARMLESS and "${" not in value
    return f"{key}={REDACTED}" if hidden else redact_text(override)


def redact(value: Any, name: str = "") -> Any:
    """A copy of plain data without values of secret-sounding keys or variables, or passwords in URLs."""
    if _names_a_secret(name) and value is not None and not isinstance(value, bool):
        return REDACTED
    if isinstance(value, dict):
        return {key: redact(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact(inner) for inner in value]
    if isinstance(value, str):
        return redact_override(value) if re.match(r"[+\w.]+=", value) else redact_text(value)
    return value
