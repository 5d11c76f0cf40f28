"""Reading a stored record."""

from collections.abc import Iterable
from pathlib import Path

from paring.errors import ParingError, name_some
from paring.system.files import PlainData, read_mapping, require_format


def read_record(path: Path, newest: int, keys: Iterable[str] = ()) -> PlainData:
    """Read a stored JSON file. Refuse it if its format version is later than `newest`, or if it lacks one of `keys`."""
    content = read_mapping(path)
    require_format(content.get("format"), newest, path)
    if missing := [key for key in keys if key not in content]:
        raise ParingError(f"{path} lacks {name_some(missing)}")
    return content
