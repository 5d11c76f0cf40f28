"""Importing and calling the code that a config names."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from paring.errors import ParingError


def import_callable(path: str, key: str) -> Callable[..., Any]:
    parts = path.replace(":", ".").split(".")
    for cut in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:cut])
        try:
            found: Any = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise ParingError(f"{key}={path}: importing {name} needs {error.name}") from error
            continue
        for attribute in parts[cut:]:
            found = getattr(found, attribute, None)
        if callable(found):
            return found  # type: ignore[no-any-return]
        raise ParingError(f"{key}={path}: {name} has no callable {'.'.join(parts[cut:])}")
    raise ParingError(f"{key}={path} cannot be imported; give module.name, in this folder or on PYTHONPATH")


def call_target(path: str, key: str, given: Mapping[str, Any], offered: Mapping[str, Any]) -> Any:
    """Call the user's callable with `given`, and with those of `offered` that it names."""
    target = import_callable(path, key)
    signature = inspect.signature(target)
    names = set(signature.parameters)
    if path.startswith("torchvision.") and any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        names.add("num_classes")
    arguments = {**{name: value for name, value in offered.items() if name in names}, **given}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ParingError(f"{key}={path}: {error}") from error
    return target(**arguments)
