"""Keeping credentials out of everything that a run stores or logs.

A redacted config is never what identifies a run or a cache entry: their digests are taken from the real values.
"""

import hashlib
import json
import os
import re
from typing import Any

REDACTED = "REDACTED"
_SECRET = (
    r"(?:(?:api|access|secret|private|account)_?key"  # such as `api_key` or `apikey`
    r"|token|secret"
    r"|pass(?:w(?:or)?d|phrase)|pwd"  # `password`, `passwd`, `passphrase` or `pwd`
    r"|credentials?|authorization)"
)
# A name whose last word is a secret one, as in `api_key`, `db.password` or `accessToken`.
_SECRET_NAME = re.compile(
    r"(?:^|[._-]|(?-i:(?<=[a-z])(?=[A-Z])))"  # a word begins at the start, after a separator, or at a camelCase capital
    rf"(?:{_SECRET}|auth|(?<=db_)pass)$",  # `pass` counts only in `db_pass`
    re.IGNORECASE,
)
# `name=value` or `name: value` within a text, for a secret name. The groups are the name with its sign, and the value.
_ASSIGNMENT = re.compile(
    rf"(\b\w*?(?<![a-z])(?:{_SECRET}|sig|signature)"  # a name that ends in a secret word, with no letter just before it
    r"(?:=|:\s*))"  # its sign
    r"""('[^']*'|"[^"]*"|[^\s,;&}'"]+)""",  # a value in quotes, or one that ends at a space or a separator
    re.IGNORECASE,
)
_USER_INFO = re.compile(r"(?<=://)[^/\s@]+(?=@)")  # the `user:password` of a URL
_MODEL_TOKEN_NAME = re.compile(  # names such as `eos_token`, which are a model's tokens and no credentials
    r"(?:^|[._-])(?:pool(?:ing)?|class|cls|dist|reg|eos|bos|pad|sep|mask|unk|blank|start|end|stop|special|image|query"
    r"|first|last|per)[_-]token\W*$",
    re.IGNORECASE,
)
_HARMLESS = ("true", "false", "null", "none")  # as in timm's class_token=false
_SHORTEST_SECRET = 8  # a shorter value of an environment variable is not looked for in texts


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _MODEL_TOKEN_NAME.search(name)


def _is_harmless(value: str) -> bool:
    """Tell whether the value is a switch or an interpolation such as `${oc.env:KEY}`, and so no credential."""
    return value.lower() in _HARMLESS or "${" in value


def _redact_assignment(assignment: re.Match[str]) -> str:
    """Return the text of a match of `_ASSIGNMENT`, with its value hidden if that may be a credential."""
    name, value = assignment.groups()
    return assignment[0] if _is_harmless(value) or _MODEL_TOKEN_NAME.search(name) else name + REDACTED


def secret_digest(values: object) -> str:
    """Return a digest that tells redacted values apart, and is too slow to guess them from."""
    text = json.dumps(values, sort_keys=True).encode()
    return hashlib.pbkdf2_hmac("sha256", text, b"paring", 200_000).hex()[:8]  # a fixed salt, and 200,000 iterations


def redact_text(text: str) -> str:
    """Hide the values of secret environment variables, assignments to secret names, and logins in URLs."""
    for name, value in os.environ.items():
        # PWD and OLDPWD are working folders.
        if len(value) >= _SHORTEST_SECRET and _names_a_secret(name) and not name.endswith("PWD"):
            text = text.replace(value, REDACTED)
    text = _ASSIGNMENT.sub(_redact_assignment, text)
    return _USER_INFO.sub(REDACTED, text)


def redact_override(override: str) -> str:
    """Hide the value of a `key=value` override if any part of its key names a secret."""
    key, _, value = override.partition("=")
    if any(map(_names_a_secret, key.lstrip("+").split("."))) and not _is_harmless(value):
        return f"{key}={REDACTED}"
    return redact_text(override)


def redact(value: Any, name: str = "") -> Any:
    """Return a copy of plain data with its credentials hidden. `name` is the key under which `value` lies.

    That hides the values of keys whose names sound secret, and in each string whatever `redact_text` hides.
    """
    if _names_a_secret(name) and value is not None and not isinstance(value, bool):
        return REDACTED
    if isinstance(value, dict):
        return {key: redact(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact(inner) for inner in value]
    if isinstance(value, str):
        # A string that starts like `db.password=` or `+key=` is taken for an override.
        return redact_override(value) if re.match(r"[+\w.]+=", value) else redact_text(value)
    return value
