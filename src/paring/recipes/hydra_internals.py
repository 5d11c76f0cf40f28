"""All the code that depends on Hydra's private modules.

Hydra reads configs through "sources", each of which serves the addresses that begin with its `scheme`.
"""

import re
from pathlib import Path
from typing import Any

from antlr4 import CommonTokenStream, InputStream
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra as Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.grammar.gen.OverrideLexer import OverrideLexer
from hydra.grammar.gen.OverrideParser import OverrideParser
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from paring.config.defaults import CONF, ROOT, plugin_defaults
from paring.config.validation import import_plugins
from paring.plugins.registry import PLUGINS
from paring.recipes.typed_yaml import config_from
from paring.system.files import read_text, require_distinct

# Hydra labels each folder that it searches with the name of a "provider". The user's folder gets this name if it
# supplies the main config. Under any other name, a file called `config` in that folder is taken to belong to some other
# project, and is ignored.
_MAIN_PROVIDER = "main-config"


class UserFiles(FileConfigSource):
    """Reads the config files that a user has written, as opposed to those that are shipped with Paring.

    Unlike Hydra's own source, it reads `.yml`, UTF-16, and a byte-order mark before `# @package`.
    """

    @staticmethod
    def scheme() -> str:
        return "typed"

    def _file(self, config_path: str) -> Path | None:
        """Return the `.yaml` or `.yml` file that a config's name stands for, or None if there is none to use."""
        stem = re.sub(r"\.ya?ml$", "", config_path)
        if stem == "config" and self.provider != _MAIN_PROVIDER:
            return None
        paths = Path(self.path, f"{stem}.yaml"), Path(self.path, f"{stem}.yml")
        return next(filter(Path.is_file, paths), None)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        text = read_text(path)
        config = config_from(text, path)
        # The plug-ins are imported at once, since this very file may choose a method that they register.
        if isinstance(config, DictConfig) and config.get("plugins"):
            import_plugins(config.plugins if isinstance(config.plugins, str) else list(config.plugins))
        return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text))


class ShippedFiles(FileConfigSource):
    """Reads `conf/`, and also serves each registered method or task as if it had a file there with all its keys."""

    @staticmethod
    def scheme() -> str:
        return "shipped"

    def is_config(self, config_path: str) -> bool:
        return plugin_defaults(config_path.removesuffix(".yaml")) is not None or super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        values = plugin_defaults(config_path.removesuffix(".yaml"))
        if values is None:
            return super().load_config(config_path)
        # The header is that of a file with no `# @package` line.
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """List a group's files and its registered plug-ins. The latter are left out if subgroups are asked for."""
        registered = {} if results_filter == ObjectType.GROUP else PLUGINS.get(config_path, {})
        return sorted({*super().list(config_path, results_filter), *registered})


def new_hydra(own_folder: Path | None, *, own_main: bool) -> Hydra:
    """Return a Hydra that finds the shipped configs, and the user's configs in `own_folder`.

    With `own_main`, the main config may come from the user's folder too.
    """
    for source in (UserFiles, ShippedFiles):
        SourcesRegistry.instance().register(source)
    search = create_config_search_path(f"{ShippedFiles.scheme()}://{CONF}")
    # The folder `sweeps/` lies in `ROOT`, beside `conf/`. It is searched right after `conf/`, whose provider is "main".
    search.append("sweeps", f"file://{ROOT}", SearchPathQuery(provider="main"))
    if own_folder is not None:  # first, so that a user's file wins over a shipped one of its name
        search.prepend(_MAIN_PROVIDER if own_main else "command-line", f"{UserFiles.scheme()}://{own_folder}")
    return Hydra.create_main_hydra2("paring", search)


def keys_in_own_files(hydra: Hydra, name: str, overrides: list[str]) -> set[str]:
    """Return the groups that the user's files or an experiment choose, and the keys that they set.

    `name` is the name of the main config.
    """
    loader: Any = hydra.config_loader
    defaults_list = loader.compute_defaults_list(name, overrides, RunMode.RUN)
    keys = {group for group in defaults_list.overrides.override_choices if not group.startswith("hydra")}
    for entry in defaults_list.defaults:  # one for each file that goes into the config
        loaded = loader.repository.load_config(entry.config_path)
        if loaded.path.startswith(UserFiles.scheme()) or entry.config_path.startswith(("experiment/", "sweeps/")):
            content: Any = OmegaConf.to_container(loaded.config)
            if entry.package:  # the section of the config that the file's content goes to
                content = {entry.package: content}
            for group, inner in content.items():
                keys |= {f"{group}.{key}" for key in inner} if isinstance(inner, dict) else {group}
    return keys


def parsed_overrides(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


def refuse_repeated_keys(key: str, value: str) -> None:
    """Refuse a value like `{a:1,a:2}`, of which Hydra would silently keep the last."""
    # Hydra's parsed value would have lost the repeated key, so this walks the syntax tree of its grammar instead.
    lexer = OverrideLexer(InputStream(f"key={value}"))
    parser = OverrideParser(CommonTokenStream(lexer))
    for recognizer in (lexer, parser):
        recognizer.removeErrorListeners()  # which would print each syntax error
    pending = [parser.override()]  # the nodes that are still to be visited, starting with the root
    while pending:
        children = getattr(pending.pop(), "children", None) or []
        pairs = [child for child in children if isinstance(child, OverrideParser.DictKeyValuePairContext)]
        require_distinct((pair.getChild(0).getText().strip() for pair in pairs), f"{key}: the key")
        pending += children
