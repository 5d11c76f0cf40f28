"""From a config to the compression callbacks."""

import inspect
from dataclasses import MISSING
from functools import partial

from torch import nn

from paring.callbacks.base import AnyMethod, CompressionCallback
from paring.callbacks.options import Scored
from paring.config.code_keys import names_code
from paring.config.plugins import methods_in
from paring.config.schema import Config
from paring.errors import ParingError
from paring.layers.scores import rule_for
from paring.system.user_code import call_target, import_callable


def build_methods(config: Config, teacher: nn.Module | None = None) -> list[AnyMethod]:
    """`teacher` is needed for training only."""
    built = []
    for method in methods_in(config):
        if (extra := method.keywords(config)) is None:
            continue
        keywords, key = (
            {**method.options.keywords_from(config.choice(method.group)), **extra},
            f"{method.group}._target_",
        )
        make = import_callable(method.callback, key) if isinstance(method.callback, str) else method.callback
        if keywords.get("teacher", "ema") != "ema":
            keywords["teacher"] = "dense" if teacher is None else teacher
        for name in (name for name in ("score", "target") if names_code(name, keywords.get(name))):
            target = import_callable(keywords[name], f"{method.group}.score" if name == "score" else key)
            if isinstance(target, type) and issubclass(target, CompressionCallback):
                section, usual = config.choice(method.group), method.options.defaults()
                own = inspect.signature(target).parameters  # the config is what runs, so its values come first
                given = {k: v for k, v in section.items() if k in own or v != usual.get(k, MISSING)}
                make, keywords = partial(call_target, given.pop("_target_"), key, given, {}), {}
                del given["kind"]
        if method.group == "prune" and issubclass(method.options, Scored) and "score" in keywords:
            rule_for(keywords["score"])  # which refuses one that names something unknown
        built.append(make(**keywords))
    for callback in (callback for callback in built if not hasattr(callback, "stage")):
        raise ParingError(f"{type(callback).__name__} needs a stage, such as `stage = paring.Stage.PRUNE`")
    return built
