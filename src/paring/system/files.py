"""Writing files whole or not at all, and reading and checking text, JSON and YAML files."""

import codecs
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from paring.errors import ParingError
from paring.system.manifest import Manifest

MAX_BYTES = 32 * 2**20  # of a text file
PlainData = dict[str, Any]
"""Values by their keys, of the kinds that JSON and YAML hold."""
MAX_DEPTH = 32  # of the nesting in a YAML file
_MAX_VALUES = 200_000  # in a YAML file, with its aliases written out


def absolute_path(typed: object) -> Path:
    """Return the absolute form of a path that a user has typed, with `~` expanded."""
    return Path(str(typed)).expanduser().absolute()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `path` atomically when the block ends. A failure leaves `path` as it was.

    A folder's manifest lists the files that Paring writes there, with their digests. If it lists this name, the file is
    replaced only if it is still the one that Paring wrote.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        manifest = Manifest(path.parent)
        if path.name in manifest.digests:
            manifest.install(partial, path.name)
        else:
            partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise ParingError(
            f"cannot write {path}: {cause.strerror or cause}. Any earlier version of the file is intact."
        ) from error
    finally:
        with suppress(OSError):  # after a success, the partial file is gone already
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_text(path: Path, most_bytes: int = MAX_BYTES) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark (which PowerShell writes)."""
    try:
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size or most_bytes  # a pipe reports its size as 0
            raw = stream.read(min(most_bytes, size) + 1)  # one byte more shows whether the file is over the limit
        if len(raw) > most_bytes:
            raise ParingError(f"{path} is over the limit of {most_bytes // 2**20} MB for a text file")
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise ParingError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ParingError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_lines(path: Path, most_bytes: int = MAX_BYTES) -> list[str]:
    """Return the lines of a text file. Only CR, LF and CRLF end a line, unlike in `str.splitlines`."""
    return re.split(r"\r\n?|\n", read_text(path, most_bytes))


def require_distinct(names: Iterable[str], what: str = "the key") -> None:
    """Refuse a name that appears twice. `what` precedes it in the message."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ParingError(f"{what} {name!r} appears twice")


def _without_repeats(pairs: list[tuple[str, Any]]) -> PlainData:
    require_distinct(key for key, _ in pairs)
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, keeps keys as typed (layer `1.10` is not 1.1) and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _without_repeats(
            [(str(key.value), self.construct_object(value, deep=True)) for key, value in node.value]
        )


# The pattern matches any number with an exponent, and the list has the characters with which one can begin.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def require_bounded_yaml(text: str, most_values: int) -> None:
    """Refuse YAML that is nested too deeply, is circular, or is too large once its aliases are written out.

    Only the parser's events are read, so no value is built.
    """
    # For each value so far, with the aliases written out: how many collections are open there.
    depths: list[int] = []
    # For each collection that is still open: its anchor, and its place in `depths`.
    open_collections: list[tuple[str | None, int]] = []
    # For each anchor of a collection: the depths of its values, counted from just outside it.
    anchored: dict[str | None, list[int]] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        added = [0]  # the relative depths of the values that this event adds: one value, unless it is an alias
        match event:
            case yaml.AliasEvent():
                if event.anchor in dict(open_collections):  # the alias lies within the collection that it names
                    raise ParingError(f"the alias *{event.anchor} is circular")
                added = anchored.get(event.anchor, added)
            case yaml.CollectionStartEvent():
                open_collections.append((event.anchor, len(depths)))
            case yaml.CollectionEndEvent():
                anchor, start = open_collections.pop()
                anchored[anchor] = [depth - len(open_collections) for depth in depths[start:]]
                continue
        if len(open_collections) + max(added) > MAX_DEPTH:
            raise ParingError(f"it is nested more deeply than the limit of {MAX_DEPTH}")
        depths += [len(open_collections) + depth for depth in added]
        if len(depths) > most_values:
            raise ParingError(f"with its aliases written out it is over the limit of {most_values:,} values")


def read_mapping(path: Path) -> PlainData:
    """Read a JSON or YAML file that holds a mapping."""
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            require_bounded_yaml(text, _MAX_VALUES)
            content = yaml.load(text, _Loader)
    except RecursionError:
        raise ParingError(f"cannot parse {path}: it is nested too deeply") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ParingError(f"cannot parse {path}: {error}") from error
    if not isinstance(content, dict):
        raise ParingError(f"{path} must hold a mapping of names to values")
    return content


def require_format(found: object, newest: int, source: object) -> None:
    """Refuse a stored file whose format version this release does not know.

    `found` is the version that the file states, and `source` names the file in the message.
    """
    if isinstance(found, bool) or not isinstance(found, int | float) or found < 1:
        raise ParingError(f"{source} has no valid Paring format version (found {found!r})")
    if found > newest:
        raise ParingError(
            f"{source} has format {found}, which is newer than this Paring reads ({newest}); upgrade Paring"
        )
