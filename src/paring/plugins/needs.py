"""What a method or a task may need, and what a task or a target may support.

For example, a method that removes channels needs "other sizes". A run is refused if its task or its target does not
support one of its needs. The rest of this file has the types of the functions that a plug-in supplies.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from paring.config.schema import Config

Need = Literal["labels", "whole model", "other sizes", "scan", "graph", "language model", "suppression", "cache"]
NEEDS: dict[Need, str] = {
    "labels": "labels",
    "whole model": "the whole model at once",  # in memory, as for training, and not one transformer block at a time
    "other sizes": "layers or inputs of other sizes",
    "scan": "a scan of the whole model",  # which measures how sensitive each layer is
    "graph": "a file that holds any model's forward pass",  # as a graph of operators, which ONNX does
    "language model": "a file for a language model",  # which holds only weights, for a runtime that has the code
    "suppression": "a file that holds its NMS",  # a detector's non-maximum suppression
    "cache": "a file with a key-value cache",  # a decoder's, which starts empty and grows with each token
}
"""The words for each need, in a message."""

Needs = Callable[["Config"], Mapping[Need, str]]
"""Gives what a plug-in needs under this config, each with the setting that causes it."""
Defaults = Callable[["Config"], Mapping[str, Any]]
"""Gives values by `group.key`, for the keys that the user has not set. The config is not checked yet."""
Check = Callable[["Config"], None]
"""Raises a `ParingError` for values that the plug-in cannot work with."""
IdleKeys = Iterable[tuple[tuple[str, ...], str]]
"""Each item is (keys, reason): some config keys, or prefixes of keys, that have no effect, and why they have none."""
Unused = Callable[["Config"], IdleKeys]
"""Gives the keys that have no effect under this config."""
