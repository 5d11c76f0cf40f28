"""Keeping a list of the files that Paring wrote into a folder, so that it overwrites and deletes no others."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from paring.errors import ParingError
from paring.system.digests import file_digest

NAME = ".paring-files.json"
_MOVE_IT = "move it, or choose another folder"


class Manifest:
    """Records which files in a folder Paring wrote.

    `digests` has each file name that Paring has reserved with `claim`, and the digests of what Paring wrote under that
    name. There are none before it is first written, and two after it was replaced: see `install`. A file that the user
    has changed matches no digest, and so counts as the user's.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / NAME
        try:
            self.digests: dict[str, list[str]] = dict(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            self.digests = {}
        except (ValueError, TypeError) as error:
            raise ParingError(f"{self.path} is damaged; delete it, and move the files that are in the way") from error
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in self.digests):
            raise ParingError(f"{self.path} names a file outside its folder, which Paring never writes")

    def _save(self) -> None:
        partial = self.path.with_name(f"{NAME}.{os.getpid()}.partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self.digests, indent=1), encoding="utf-8")
            partial.replace(self.path)
        except OSError as error:
            raise ParingError(f"cannot write to {self.folder}: {error.strerror}") from error

    def owns(self, name: str) -> bool:
        """Return whether the file of this name exists, and is as Paring wrote it."""
        path = self.folder / name
        return path.is_file() and name in self.digests and file_digest(path) in self.digests[name]

    def owned(self) -> list[str]:
        """Return the names of all the files here that are Paring's."""
        return [name for name in self.digests if self.owns(name)]

    def require_free(self, names: Iterable[str], advice: str = _MOVE_IT) -> None:
        """Refuse if a file of the user's has one of these names. The message ends with `advice`."""
        for name in names:
            path = self.folder / name
            if os.path.lexists(path) and not self.owns(name):
                raise ParingError(f"{path} exists and is not Paring's, so it will not be overwritten; {advice}")

    def claim(self, names: Iterable[str], advice: str = _MOVE_IT) -> None:
        """Reserve these names for Paring, or refuse if a file of the user's has one of them.

        From then on, `replacing` in `paring.system.files` checks again before it overwrites any of them.
        """
        names = list(names)
        self.require_free(names, advice)
        if set(names) - self.digests.keys():
            self.digests = {name: [] for name in names} | self.digests
            self._save()

    def adopt(self, names: Iterable[str]) -> None:
        """Record each of these files as Paring's, with its present content. A name without a file is skipped."""
        self.digests |= {name: [file_digest(self.folder / name)] for name in names if (self.folder / name).is_file()}
        self._save()

    def install(self, source: Path, name: str) -> None:
        """Rename `source` to `name`.

        The digests of the old and the new file are both saved first. So if the process is killed in between, whichever
        file is there still counts as Paring's.
        """
        self.require_free([name])
        path = self.folder / name
        self.digests[name] = [file_digest(file) for file in (path, source) if file.exists()]
        self._save()
        path.parent.mkdir(parents=True, exist_ok=True)
        source.replace(path)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that are Paring's."""
        for name in filter(self.owns, list(names)):
            (self.folder / name).unlink()
