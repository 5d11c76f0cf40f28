"""Building the compression callbacks that a config asks for.

A `Method` is the registered description of one way to compress. Its `group` is its section of the config, such as
"prune". In that section, `kind` chooses the method, and `_target_` may give the import path of the user's own code.
"""

import inspect
from dataclasses import MISSING
from typing import Any

from torch import nn

from paring.callbacks.base import AnyMethod, CompressionCallback
from paring.callbacks.options import Keywords, Scored
from paring.config.code_keys import names_code
from paring.config.plugins import methods_in
from paring.config.schema import Config
from paring.errors import ParingError
from paring.layers.scores import rule_for
from paring.plugins.method import Method
from paring.system.user_code import call_target, import_callable


def _users_callback(method: Method, config: Config, callback_type: type) -> Any:
    """Build the user's callback class that the config names.

    The class gets each config key that its signature names, and each key that is not at its default value.
    """
    defaults = method.options.defaults()
    # A key that the class names is passed even at its default, so that the config overrules the class's own default.
    parameters = inspect.signature(callback_type).parameters
    section = config.choice(method.group)
    keywords = {
        key: value for key, value in section.items() if key in parameters or value != defaults.get(key, MISSING)
    }
    path = keywords.pop("_target_")
    del keywords["kind"]  # it only chooses the method, as `_target_` chooses the class
    return call_target(path, f"{method.group}._target_", keywords, offered={})


def _callback(method: Method, config: Config, keywords: Keywords) -> Any:
    """Build the method's callback from `keywords`. If they name a callback class of the user's, build that instead."""
    key = f"{method.group}._target_"  # the config key that an import error names
    if names_code("target", keywords.get("target")):  # the config's `_target_`, if that is an import path
        imported = import_callable(keywords["target"], key)
        if isinstance(imported, type) and issubclass(imported, CompressionCallback):
            return _users_callback(method, config, imported)
    if method.group == "prune" and issubclass(method.options, Scored) and "score" in keywords:
        rule_for(keywords["score"])  # refuses a score function that needs an argument which Paring cannot give
    callback_factory = import_callable(method.callback, key) if isinstance(method.callback, str) else method.callback
    return callback_factory(**keywords)


def build_methods(config: Config, teacher: nn.Module | None = None) -> list[AnyMethod]:
    """Return a callback for each method that the config switches on. `teacher` is needed for training only."""
    built = []
    for method in methods_in(config):
        # These are the keywords from other sections of the config. None means that the method does not run.
        extra = method.keywords(config)
        if extra is None:
            continue
        keywords = {**method.options.keywords_from(config.choice(method.group)), **extra}
        # Only distillation has a "teacher". Unless that is "ema", the moving average of the model itself, the config's
        # name or path is replaced by the loaded model. If none was loaded, "dense" is a stand-in.
        if "teacher" in keywords and keywords["teacher"] != "ema":
            keywords["teacher"] = "dense" if teacher is None else teacher
        callback = _callback(method, config, keywords)
        if not hasattr(callback, "stage"):  # its place in the order in which the methods act
            raise ParingError(f"{type(callback).__name__} needs a stage, such as `stage = paring.Stage.PRUNE`")
        built.append(callback)
    return built
