"""Finding the splits, classes and images of a folder."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paring.data.decoding import SUFFIXES
from paring.errors import ParingError, name_some

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
           "test": "test", "testing": "test"}  # fmt: skip
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin")


@dataclass
class Listing:
    classes: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _name(entry: os.DirEntry[str]) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents apart from their letters


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return sorted((e for e in found if e.name[0] != "." and e.name.lower() not in _CLUTTER), key=_name)
    except OSError as error:
        raise ParingError(f"cannot list {folder}: {error.strerror}") from error


def _files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) not in above:  # a link may lead back up
        for entry in _entries(folder):
            yield from _files(entry.path, above | {real}) if entry.is_dir() else [entry.path]


def _is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _split_folders(root: Path, notes: list[str]) -> dict[str, str]:
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    splits: dict[str, str] = {}
    for entry in folders:
        if (split := _SPLITS.get(entry.name.lower())) and splits.setdefault(split, entry.path) != entry.path:
            raise ParingError(f"{splits[split]} and {entry.path} are both the {split} split; keep one")
    nested = any(entry.is_dir() for path in splits.values() for entry in _entries(path))
    if not nested:  # so `train` beside `bus` and `car` is a class
        if len(splits) > 1:
            raise ParingError(f"the splits of {root} need one folder for each class, such as train/cat/")
        if len(folders) == 1:
            raise ParingError(f"{root} holds one folder only; did you mean data.root={folders[0].path}?")
        return {"train": str(root)}
    if "train" not in splits:
        raise ParingError(f"{root} has {name_some([Path(p).name for p in splits.values()])} but no train folder")
    if others := [entry.name for entry in folders if entry.path not in splits.values()]:
        notes.append(f"Folders that are no split were left out: {name_some(others)}.")
    return splits


def list_folder(root: Path) -> Listing:
    """Classes are the sorted names of all splits together, so a class missing from one shifts no label."""
    if not root.is_dir():
        raise ParingError(f"data.root={root} is not a folder")
    listing, others = Listing(), []
    found: dict[tuple[str, str], list[str]] = {}
    folders = _split_folders(root, listing.notes)
    for split, folder in folders.items():
        for entry in _entries(folder):
            if entry.is_dir():
                files = list(_files(entry.path))
                found.setdefault((split, _name(entry)), []).extend(filter(_is_image, files))
                others += [path for path in files if not _is_image(path)]
            elif _is_image(entry.path):
                others.append(entry.path)
        if not any(paths for (part, _), paths in found.items() if part == split):
            raise ParingError(f"{folder} has no images in class folders, such as {Path(folder, 'cat', '1.jpg')}")
    if others:
        listing.notes.append(f"Files that are not images, or in no class, were left out: {name_some(others, 3)}.")

    # An empty class folder keeps its place, since a trained head counts it.
    listing.classes = sorted({name for _, name in found})
    if len(listing.classes) < 2:
        raise ParingError(f"{root} has one class only: {listing.classes[0]}")
    trained = {name.casefold(): name for split, name in found if split == "train"}
    untrained = [name for name in listing.classes if not found.get(("train", name))]
    for name in untrained:
        if trained.get(name.casefold(), name) != name and ("train", name) not in found:
            raise ParingError(f"the class {name!r} is spelled {trained[name.casefold()]!r} in train; rename one")
    if untrained:
        listing.notes.append(f"These classes have no training image: {name_some(untrained)}.")
    labels = {name: label for label, name in enumerate(listing.classes)}
    for split, name in sorted(found, key=lambda key: (key[0] != "train", key)):
        listing.paths += found[split, name]
        listing.labels += [labels[name]] * len(found[split, name])
        listing.splits += [split] * len(found[split, name])
    return listing
