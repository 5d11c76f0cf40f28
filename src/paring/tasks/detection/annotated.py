"""The types for annotated images, and the helpers with which every layout finds a file's image and split."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from paring.data.images.folders import split_named_within
from paring.errors import ParingError
from paring.system.files import read_lines

# The kinds of box.
PLAIN = 0
CROWD = 1  # COCO's `iscrowd`
DIFFICULT = 2  # Pascal VOC's `difficult`

Images = dict[str, list[Path]]
"""The images of a folder, by their stem in lower case."""
Splits = dict[Path, str]
"""The split of each image."""


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]
    """Left, top, right and bottom, as shares of the upright image's width and height."""
    kind: int = PLAIN
    fill: float = 1.0
    """The object's area as a share of the box's, by which COCO tells small objects from large."""


@dataclass
class Annotations:
    boxes: dict[Path, list[Box]] = field(default_factory=dict)
    """The boxes of each image."""
    splits: Splits = field(default_factory=dict)
    declared: list[str] = field(default_factory=list)
    """The classes in the order that the files give them."""
    notes: list[str] = field(default_factory=list)


def files_in(root: Path, *suffixes: str) -> Iterator[Path]:
    """Yield the files with these endings, in sorted order. Hidden files and folders, and runs' folders, are skipped."""
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name != "__MACOSX" and not Path(folder, name, "run.json").exists()
        )
        yield from (Path(folder, name) for name in sorted(names) if name.lower().endswith(suffixes) and name[0] != ".")


def filled_lines(path: Path) -> Iterator[str]:
    return filter(None, map(str.strip, read_lines(path)))


def split_in(path: Path, root: Path) -> str | None:
    """Return the split that the deepest part of the path names, below `root`."""
    return next(filter(None, map(split_named_within, reversed(path.relative_to(root).parts))), None)


def split_by_folder(image: Path, root: Path) -> str:
    return split_in(image.parent, root) or "train"


def nearest(candidates: list[Path], to: Path, root: Path) -> Path | None:
    """Return the candidate whose path shares the most folder names with that of the file `to`.

    Being in the same split as `to` breaks a tie. A tie that remains is an error.
    """

    def likeness(path: Path) -> tuple[int, bool]:
        same_split = split_in(path.parent, root) == split_in(to.with_suffix(""), root)
        return len(set(path.parent.parts) & set(to.parent.parts)), same_split

    ranked = sorted(candidates, key=likeness, reverse=True)
    if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
        raise ParingError(f"{to} may be for {ranked[0]} or for {ranked[1]}; give them different names")
    return next(iter(ranked), None)


def listed_splits(lists: dict[Path, str], images: Images, root: Path) -> Splits:
    """Return the split of each image that these files list, one on each line. `lists` has each file's split."""
    splits: Splits = {}
    for path, split in lists.items():
        for line in filled_lines(path):
            given = PureWindowsPath(line)
            candidates = images.get(given.name.lower()) or images.get(given.stem.lower(), [])
            in_same_folder = [image for image in candidates if image.parent.name == given.parent.name]
            image = nearest(in_same_folder or candidates, path, root)
            if image is not None and splits.setdefault(image, split) != split:
                raise ParingError(f"{line} is listed for both {splits[image]} and {split}")
    return splits
