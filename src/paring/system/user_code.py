"""Importing and calling the code that a config names."""

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from paring.errors import ParingError, not_among

UserFunction = Callable[..., Any]
"""A function or a class of the user's, whose signature is known only once it is imported."""


def import_callable(path: str, key: str) -> UserFunction:
    """Import the function or class at `path`, which is written as `module.name` or `module:name`.

    `key` is the config's key, for the messages.
    """
    parts = path.replace(":", ".").split(".")
    if not all(parts) or "/" in path:  # a file's path, such as "./model.py", leaves an empty part or has a slash
        raise ParingError(f"{key}={path} is a path; give module.name, for a module in this folder or on PYTHONPATH")
    # The path does not show where the module's name ends, so the longest name is tried first.
    for module_parts in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:module_parts])
        try:
            found: Any = importlib.import_module(name)
        except SyntaxError as error:
            raise ParingError(f"{key}={path}: line {error.lineno} of {error.filename}: {error.msg}") from error
        except ModuleNotFoundError as error:
            if error.name == name or name.startswith(f"{error.name}."):
                continue  # the module or a package above it is missing, so try a shorter name
            raise ParingError(f"{key}={path}: importing {name} needs {error.name}") from error
        for attribute in parts[module_parts:]:
            found = getattr(found, attribute, None)
        if callable(found):
            return found  # type: ignore[no-any-return]
        raise ParingError(f"{key}={path}: {name} has no callable {'.'.join(parts[module_parts:])}")
    raise ParingError(f"{key}={path} cannot be imported; give module.name, in this folder or on PYTHONPATH")


def call_target(path: str, key: str, given: Mapping[str, Any], offered: Mapping[str, Any]) -> Any:
    """Import the user's callable at `path`, and call it with keywords.

    It gets all of `given`, and each keyword in `offered` for which it has a parameter. `key` is for the messages.
    """
    target = import_callable(path, key)
    parameters = _parameters_of(target)
    names = set(parameters)
    # torchvision's builders take `num_classes` through `**kwargs`, so their signatures do not show it.
    if path.startswith("torchvision.") and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        names.add("num_classes")
    accepted = {name: value for name, value in offered.items() if name in names}
    return _call(target, f"{key}={path}", **{**accepted, **given})


class KeywordFilter:
    """Wraps a function of the user's, so that it is passed only the keywords that it asks for.

    A call passes on its value, the fixed `arguments`, and each offered keyword for which the function has a parameter.
    For `def score(weight, name)`, the call `rule(w, name="fc", step=3)` becomes `score(w, name="fc")`.

    The function may be given by its import path. It may also be a class, which is then built with `arguments`, and
    whose instance is called. `key` is the config's key, for the messages. The attribute `first` is the name of the
    function's first parameter.
    """

    def __init__(self, function: str | UserFunction, key: str, arguments: Mapping[str, Any] | None = None) -> None:
        self.label = f"{key}={getattr(function, '__name__', function)}"
        self.function = import_callable(function, key) if isinstance(function, str) else function
        self.arguments = dict(arguments or {})
        if inspect.isclass(self.function):  # it is built with the arguments, and its instance is called
            self.function = _call(self.function, self.label, **self.arguments)
            self.arguments = {}
        self.parameters = list(_parameters_of(self.function))
        self.first = next(iter(self.parameters), None)

    def __str__(self) -> str:
        return self.label

    def takes(self, name: str) -> bool:
        """Return whether the function has a parameter of this name, after its first."""
        return name in self.parameters[1:]

    def require_among(self, offered: Collection[str]) -> None:
        """Refuse a function that requires a keyword which is neither `offered` nor among the fixed `arguments`."""
        # The first parameter is skipped, since it takes the call's value.
        for name, parameter in list(_parameters_of(self.function).items())[1:]:
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not is_variadic and name not in (*offered, *self.arguments):
                raise ParingError(not_among(f"{self} names {name}, which Paring cannot give it", name, offered))

    def __call__(self, value: Any, **offered: Any) -> Any:
        named = {name: item for name, item in offered.items() if self.takes(name)}
        return _call(self.function, self.label, value, **(named | self.arguments))


def _parameters_of(function: UserFunction) -> Mapping[str, inspect.Parameter]:
    """Return the function's parameters by name, or none if it has no signature."""
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in, such as torch.abs
        return {}


def _call(function: UserFunction, label: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's `function`, which `label` names in a message.

    Arguments that do not fit its signature are reported as the user's mistake. A TypeError that is raised inside the
    function is left as it is.
    """
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ParingError(f"{label}: {error}") from error
    except ValueError:  # a built-in has no signature to check
        pass
    return function(*args, **kwargs)


def instantiate(spec: Any, key: str, /, *args: Any, **offered: Any) -> Any:
    """Build the object that `spec` describes by `_target_`, with `_args_` and `_partial_` as in Hydra.

    `_target_` is the import path of what to call, `_args_` are its positional arguments, and the other entries are its
    keywords. With `_partial_`, the call is returned as a `functools.partial`, and is not made.

    Objects that are nested in `spec` are built too. The outermost one is also passed `args`, and each keyword in
    `offered` for which it has a parameter. `key` is the config's key, for the messages.
    """
    if isinstance(spec, list):
        return [instantiate(item, key) for item in spec]
    if not isinstance(spec, Mapping):
        return spec
    entries = {name: instantiate(value, f"{key}.{name}") for name, value in spec.items()}
    if "_target_" not in entries:
        return entries
    path = entries.pop("_target_")
    target = import_callable(str(path), f"{key}._target_")
    args = (*args, *entries.pop("_args_", ()))
    is_partial = entries.pop("_partial_", False)
    keywords = {name: value for name, value in offered.items() if name in _parameters_of(target)} | entries
    if is_partial:
        return partial(target, *args, **keywords)
    try:
        return _call(target, f"{key}._target_={path}", *args, **keywords)
    except ParingError:
        raise
    except Exception as error:  # each library has its own errors for a value that it refuses
        raise ParingError(f"{key}._target_={path}: {type(error).__name__}: {error}") from error
