"""The source from which Hydra reads a user's own config files, as people save and type them."""

import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from paring.errors import ParingError
from paring.files import read_text, require_bounded_yaml

MAX_VALUES = 20_000
MAIN = "main-config"
"""The provider whose `config` file is used. For any other, a file of that name belongs to some other project."""
_TAG = "tag:yaml.org,2002:"


def _keep_as_typed(node: yaml.Node) -> None:
    """Refuse a repeated key, and keep a folder named 2024_01 from becoming the number 202401."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen and key.tag != f"{_TAG}merge":
                raise ParingError(f"the key {name!r} appears twice")
            seen.add(name)
            number = value.tag == f"{_TAG}int" or (value.tag == f"{_TAG}float" and name == "root")
            if name in ("root", "weights", "cache_dir") and number and not re.fullmatch(r"0|[1-9]\d*", value.value):
                value.tag, value.style = f"{_TAG}str", "'"
            _keep_as_typed(value)
    for child in node.value if isinstance(node, yaml.SequenceNode) else ():
        _keep_as_typed(child)


class TypedFiles(FileConfigSource):
    """Also reads `.yml`, UTF-16, and a byte-order mark, after which Hydra would miss a `# @package` line."""

    @staticmethod
    def scheme() -> str:
        return "typed"

    def _file(self, config_path: str) -> Path | None:
        stem = re.sub(r"\.ya?ml$", "", config_path)
        found = (path for suffix in ("yaml", "yml") if (path := Path(self.path, f"{stem}.{suffix}")).is_file())
        return None if stem == "config" and self.provider != MAIN else next(found, None)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        text = read_text(path)
        try:
            require_bounded_yaml(text, MAX_VALUES)
            if (node := yaml.compose(text, yaml.SafeLoader)) is not None:
                _keep_as_typed(node)
            config = OmegaConf.create("" if node is None else yaml.serialize(node, allow_unicode=True))
            return ConfigResult(self.provider, self.full_path(), config, self._get_header_dict(text))
        except (ValueError, yaml.YAMLError) as error:
            raise ParingError(f"cannot parse {path}: {error}") from error
