"""The base of the readers of a folder's boxes, with helpers to find the image and the split that a file belongs to.

There is one reader for each layout of annotation files, such as COCO's or Pascal VOC's.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from paring.data.images.folders import split_named_within
from paring.errors import ParingError, name_some
from paring.system.files import read_lines

# The kinds of box.
PLAIN = 0
CROWD = 1  # COCO's `iscrowd`
DIFFICULT = 2  # Pascal VOC's `difficult`

Images = dict[str, list[Path]]
"""The images of a folder, by their stem in lower case."""
Splits = dict[Path, str]
"""The split of each image, or of each file that lists images."""


class Box(NamedTuple):
    name: str  # that of the box's class
    corners: tuple[float, ...]
    """Left, top, right and bottom, as shares of the upright image's width and height."""
    kind: int = PLAIN
    fill: float = 1.0
    """The object's area as a share of the box's, by which COCO tells small objects from large."""


def nonblank_lines(path: Path) -> Iterator[str]:
    return (line for line in map(str.strip, read_lines(path)) if line)


class Annotations:
    """The boxes and the split of each image in the folder `root`. Each layout is a subclass, which reads them."""

    def __init__(self, root: Path, images: Images) -> None:
        self.root = root
        self.images = images
        self.boxes: dict[Path, list[Box]] = {}
        self.splits: Splits = {}
        self.declared: list[str] = []  # the classes, in the order that the files give them
        self.notes: list[str] = []  # remarks on the data, which the user is shown

    def read(self) -> None:
        """Read what the folder holds in this layout. If it is in another one, `boxes` stays empty."""
        raise NotImplementedError

    def all_images(self) -> Iterator[Path]:
        return chain(*self.images.values())

    def files(self, *suffixes: str) -> Iterator[Path]:
        """Yield the files with these endings, sorted. Hidden files and folders, and runs' folders, are skipped."""
        for folder, folders, names in os.walk(self.root, followlinks=True):
            # Changing the list in place tells `os.walk` which folders to enter. A run's folder has a run.json.
            # macOS adds the folder __MACOSX to zip files, for its own metadata.
            folders[:] = sorted(
                name
                for name in folders
                if name[0] != "." and name != "__MACOSX" and not Path(folder, name, "run.json").exists()
            )
            for name in sorted(names):
                if name.lower().endswith(suffixes) and name[0] != ".":
                    yield Path(folder, name)

    def note(self, images: list[Path], what: str) -> None:
        """Add a note that counts these images and names some, if there are any. `what` follows the count."""
        if images:
            self.notes.append(f"{len(images):,} {what} {name_some(dict.fromkeys(image.name for image in images))}.")

    def split_in(self, path: Path) -> str | None:
        """Return the split that the path names below the root, as `val` in `images/val/1.jpg`. The deepest one wins."""
        for name in reversed(path.relative_to(self.root).parts):
            if split := split_named_within(name):
                return split
        return None

    def splits_by_folder(self, images: Iterable[Path]) -> Splits:
        return {image: self.split_in(image.parent) or "train" for image in images}

    def nearest(self, candidates: list[Path], file: Path) -> Path | None:
        """Return the candidate whose path shares the most folder names with that of `file`.

        Being in the same split as `file` breaks a tie. A tie that remains is an error.
        """

        def likeness(path: Path) -> tuple[int, bool]:
            # The file's own name may give its split, as in val.txt.
            is_same_split = self.split_in(path.parent) == self.split_in(file.with_suffix(""))
            return len(set(path.parent.parts) & set(file.parent.parts)), is_same_split

        ranked = sorted(candidates, key=likeness, reverse=True)
        if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
            raise ParingError(f"{file} may be for {ranked[0]} or for {ranked[1]}; give them different names")
        return next(iter(ranked), None)

    def images_named(self, name: str) -> list[Path]:
        """Return the images that have the stem of this file name, which may be a path on Windows."""
        return self.images.get(PureWindowsPath(name).stem.lower(), [])

    def listed_splits(self, lists: Splits) -> Splits:
        """Read files such as `train.txt`, which name one image on each line, and return the split of each image.

        `lists` maps each of those files to its split.
        """
        splits: Splits = {}
        for path, split in lists.items():
            for line in nonblank_lines(path):
                listed = PureWindowsPath(line)
                # The line is first taken as a bare stem, which may hold dots, and then as a file name with a suffix.
                candidates = self.images.get(listed.name.lower()) or self.images_named(line)
                in_same_folder = [image for image in candidates if image.parent.name == listed.parent.name]
                image = self.nearest(in_same_folder or candidates, path)
                # `setdefault` assigns the split, or else returns the one that the image already has.
                if image and splits.setdefault(image, split) != split:
                    raise ParingError(f"{line} is listed for both {splits[image]} and {split}")
        return splits
