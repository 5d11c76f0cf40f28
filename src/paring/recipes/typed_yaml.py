"""Parsing a config file that a user has written, without YAML's surprises."""

import re
from pathlib import Path

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from paring.errors import ParingError
from paring.system.files import require_bounded_yaml, require_distinct

MAX_VALUES = 20_000  # the most values that a config file may hold
_TAG = "tag:yaml.org,2002:"  # the start of each tag, which is the type that YAML has inferred for a node


def _keep_as_typed(node: yaml.Node) -> None:
    """Refuse a repeated key, and keep a folder named 2024_01 from becoming the number 202401.

    That is done for the keys that hold paths, by marking the value as a quoted string. A plain integer such as 2024 is
    left alone, since it reads the same as a number. YAML's merge key `<<` may be repeated.
    """
    if isinstance(node, yaml.MappingNode):
        require_distinct(str(key.value) for key, _ in node.value if key.tag != f"{_TAG}merge")
        for key, value in node.value:  # both are nodes, and a scalar node's own `value` is its text
            name = key.value
            # A float counts only under `root`, since `weights` can also be a share, as in `shrink.weights: 0.5`.
            is_number = value.tag == f"{_TAG}int" or (value.tag == f"{_TAG}float" and name == "root")
            if name in ("root", "weights", "cache_dir") and is_number and not re.fullmatch(r"0|[1-9]\d*", value.value):
                value.tag = f"{_TAG}str"
                value.style = "'"
            _keep_as_typed(value)
    elif isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _keep_as_typed(child)


def config_from(text: str, path: Path) -> DictConfig | ListConfig:
    """Parse the text of a config file. `path` is for the message."""
    try:
        require_bounded_yaml(text, MAX_VALUES)
        node = yaml.compose(text, yaml.SafeLoader)
        if node is None:
            return OmegaConf.create()
        _keep_as_typed(node)
        return OmegaConf.create(yaml.serialize(node, allow_unicode=True))
    except (ValueError, yaml.YAMLError) as error:
        raise ParingError(f"cannot parse {path}: {error}") from error
