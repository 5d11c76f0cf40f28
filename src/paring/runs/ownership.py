"""Telling the files that Paring wrote from the user's own, which no command may overwrite."""

import re
from collections.abc import Iterable
from pathlib import Path

from paring.errors import ParingError

_HEAD = 1 << 16
_MARKS = {  # near the start of each kind of file
    **dict.fromkeys((".html", ".htm"), rb"<title>Paring: "),
    ".csv": rb"\Arun,(seed,accuracy|kind,layer),",
    ".yaml": rb"name: paring\b|paring_job",
    ".safetensors": rb'"__metadata__":\{"paring":',
    ".onnx": rb"(?s)\A.{0,8}pytorch.{0,4000}\x1a\x02n0\x22",  # the exporter's name, then our name for the first node
}


def require_own(paths: Iterable[Path], advice: str) -> None:
    for path in filter(Path.exists, paths):
        with path.open("rb") as stream:
            if not re.search(_MARKS[path.suffix.lower()], stream.read(_HEAD)):
                raise ParingError(f"{path} exists and is not Paring's, so it will not be overwritten; {advice}")
