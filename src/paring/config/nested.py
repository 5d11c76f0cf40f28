"""Walking the nested dicts and lists that a config is made of."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from paring.system.files import PlainData

KeyPath = tuple[str, ...]
"""The keys that lead to one value of a config."""


def _members(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return the (key, value) pairs of a dict, the (index, value) pairs of a list, and none for anything else."""
    match node:
        case list():
            return enumerate(node)
        case dict():
            return node.items()
    return ()


def children(node: Any) -> PlainData:
    """Return the members of a dict or a list, by their keys or indices as text. Any other value has none."""
    return {str(key): child for key, child in _members(node)}


def descendants(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `node` and every value in it, at any depth, each with its path."""
    yield path, node
    for key, child in _members(node):  # not `children`, in which the keys 1 and "1" would hide each other
        yield from descendants(child, (*path, str(key)))


def leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value in nested dicts that is no dict itself, with its path. A list counts as one value."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from leaves(child, (*path, str(key)))
    else:
        yield path, node


def value_at(values: Any, path: Sequence[str]) -> Any:
    """Return the value at this path, or None."""
    for key in path:
        values = children(values).get(str(key))
    return values


def combined(ours: Any, theirs: Any, choose: Callable[[Any, Any], Any]) -> Any:
    """Merge two nested values into one that has the structure of `ours`.

    Dicts, and lists of equal length, are merged member by member. Any other pair becomes `choose(ours, theirs)`. Where
    `theirs` lacks a key, our value stands in for theirs. For example, with `max` as `choose`, {"a": 1, "b": 2} and
    {"a": 5, "c": 9} give {"a": 5, "b": 2}.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict):
        others = children(theirs)
        return {key: combined(value, others.get(str(key), value), choose) for key, value in ours.items()}
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [combined(value, other, choose) for value, other in zip(ours, theirs, strict=True)]
    return choose(ours, theirs)
