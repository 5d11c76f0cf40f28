"""Finding the splits, classes and images of a folder."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TypeVar

from paring.data.images.decoding import SUFFIXES
from paring.errors import ParingError, name_some
from paring.system.files import read_text

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
           "test": "test", "testing": "test"}  # fmt: skip
_LOOSE_SPLITS = {**_SPLITS, "dev": "val", "eval": "val"}
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin")
_NO_CLASS = ""  # stands for the class of images that have no label
_LEFT_OUT = "Files that are not images, or in no class, were left out: {}."
Part = TypeVar("Part")
Entry = os.DirEntry[str]
ByClass = dict[str, list[str]]
"""The paths of the images of each class."""
BySplit = dict[str, ByClass]
"""The images of each split, by their class."""
ListedClasses = Sequence[str] | None
"""The classes that the user has listed in `data.classes`, if any."""
KnownClasses = Callable[[Sequence[str]], list[str] | None]
"""Maps the class folders' names to all the classes of a model that has those already."""


@dataclass
class Listing:
    """The images of a folder. `paths`, `labels` and `splits` have an entry for each image."""

    classes: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _name(entry: Entry) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents apart from their letters


def plain_name(name: str) -> str:
    """Return a class's name without what differs between a folder's and a model's spelling of it."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")


def _entries(folder: str | Path) -> list[Entry]:
    """Return what a folder holds, sorted by name, without hidden files and what other programs leave behind."""
    try:
        with os.scandir(folder) as found:
            entries = sorted((e for e in found if e.name[0] != "." and e.name.lower() not in _CLUTTER), key=_name)
    except OSError as error:
        raise ParingError(f"cannot list {folder}: {error.strerror}") from error
    for entry in entries:  # a link to an image is left to the check that names every unreadable file
        if entry.is_symlink() and not _is_image(entry.name) and not os.path.exists(entry.path):
            raise ParingError(f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist")
    return entries


def _subfolders(folder: str | Path) -> list[Entry]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _inner_names(folder: str | Path) -> set[str]:
    """Return the names of a folder's subfolders, in lower case."""
    return {_name(entry).casefold() for entry in _subfolders(folder)}


def _files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield every file below a folder. `above` has the folders that led here, since a link may lead back up."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry.path, above | {real})
        else:
            yield entry.path


def _is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _holds_results(folder: Path, cache: Path | None) -> bool:
    """Return whether Paring writes, or has written, its runs or its cache here, as under `data.root=.`."""
    if cache and cache.resolve().is_relative_to(folder):
        return True
    if any(_is_image(entry.name) for entry in _entries(folder)):
        return False
    return any(any(folder.glob(pattern)) for pattern in ("run.json", "*/run.json", "*/*/run.json"))


def _entries_without_results(root: Path, cache: Path | None) -> list[Entry]:
    return [entry for entry in _entries(root) if not (entry.is_dir() and _holds_results(Path(entry), cache))]


def _unwrapped(folder: str) -> str:
    """Step into a lone subfolder of the same name, since archives often unpack to `training_set/training_set/`."""
    inner = _subfolders(folder)
    if len(inner) == 1 and inner[0].name == Path(folder).name and _subfolders(inner[0].path):
        return inner[0].path
    return folder


def split_named_within(name: str) -> str | None:
    """Return the one split that a name mentions, as training_set, TestImages, seg_train and val2017 do."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {_LOOSE_SPLITS.get(re.sub(r"(set|data)$", "", word)) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


def split_of_folders(folders: Iterable[str]) -> str:
    """Return the first split that one of a path's folders mentions, or else `train`."""
    return next(filter(None, map(split_named_within, folders)), "train")


def _has_train_and_another(splits: Iterable[str | None]) -> bool:
    return {"train"} < set(splits) - {None}


def _confirmed_guesses(named: Mapping[str, str | None], guessed: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the guessed splits that share classes with the training folder, and that folder.

    A name that only mentions a split may be a class's, like test_tube, so it counts for nothing by itself.
    """
    train = next((path for splits in (named, guessed) for path in splits if splits[path] == "train"), None)
    if train is None:
        return {}
    classes = _inner_names(train)
    alike = [path for path in guessed if guessed[path] not in (None, "train") and _inner_names(path) & classes]
    return {path: guessed[path] for path in (train, *alike)} if alike and len(classes) > 1 else {}


def _split_folders(root: Path, folders: list[Entry], checked: bool, notes: list[str]) -> dict[str, str]:
    """Return the folder of each split. Where `folders` are classes, `root` itself is the training split.

    `checked` means that the user has listed the classes, so folders that look like splits may be classes.
    """
    named = {_unwrapped(entry.path): _SPLITS.get(entry.name.lower()) for entry in folders}
    guessed = {path: split or split_named_within(Path(path).name) for path, split in named.items()}
    if not _has_train_and_another(named.values()):
        named |= _confirmed_guesses(named, guessed)
    splits: dict[str, str] = {}
    for path, split in named.items():
        if split and splits.setdefault(split, path) != path:
            raise ParingError(f"{splits[split]} and {path} are both the {split} split; keep one")
    if not any(map(_subfolders, splits.values())):  # so `train` beside `bus` and `car` is a class
        if len(splits) > 1 and "train" in splits and len(splits) == len(folders):
            return splits
        if len(splits) > 1:
            raise ParingError(f"the splits of {root} need one folder for each class, such as train/cat/")
        if not checked and _has_train_and_another(guessed.values()) and list(guessed.values()).count(None) < 2:
            raise ParingError(
                f"{name_some([entry.name for entry in folders])} in {root} look like splits, but do not hold the same "
                "class folders. Give each a folder for each class; if they are the classes, list them in data.classes."
            )
        if len(folders) == 1:
            raise ParingError(f"{root} holds one folder only; did you mean data.root={folders[0].path}?")
        return {"train": str(root)}
    if "train" not in splits:
        raise ParingError(f"{root} has {name_some([Path(p).name for p in splits.values()])} but no train folder")
    if others := [Path(path).name for path in named if path not in splits.values()]:
        notes.append(f"Folders that are no split were left out: {name_some(others)}.")
    return splits


def _refuse_shared_subfolders(parent: str, classes: Sequence[Entry]) -> None:
    """Refuse folders that mostly hold the same folders, which are far more often splits or sites than classes."""
    subfolders = {entry.name: _inner_names(entry.path) for entry in classes}
    inner = {name: names for name, names in subfolders.items() if len(names) > 1}
    counts = Counter(chain(*inner.values()))
    shared = [name for name in counts if counts[name] > 1]
    if len(shared) > 1 and 2 * len(inner) > len(classes):
        raise ParingError(
            f"the folders {name_some(inner, 3)} of {parent} each hold {name_some(sorted(shared), 3)}, so it is unclear "
            "which are the classes. Name splits train, val and test, above the classes; point data.root at one "
            "folder; or list the outer folders in data.classes if they are the classes."
        )


def _annotated(folder: str, table: str, split: str) -> ByClass:
    """Read one folder of images, and a `table` whose lines start with an image and its class.

    Tiny-ImageNet's `val` is laid out like this.
    """
    rows = [re.split(r"\s*[\t,;]\s*|\s+", line.strip()) for line in read_text(Path(table)).splitlines()]
    classes: dict[str, str] = {}
    for image, label in (row[:2] for row in rows if len(row) > 1):
        if classes.setdefault(image.casefold(), label) != label:
            raise ParingError(f"{table} gives {image} two classes")
    found: ByClass = {}
    for path in filter(_is_image, _files(folder)):
        name = Path(path).name
        if name.casefold() not in classes:
            raise ParingError(f"{table} has no line for {name}, so the {split} split lacks a label")
        found.setdefault(classes[name.casefold()], []).append(path)
    return found


def _by_class(entries: Iterable[Entry], others: list[str]) -> ByClass:
    """Return the images in each class folder. Add images outside them, and other files in them, to `others`."""
    found: ByClass = {}
    for entry in entries:
        if entry.is_dir():
            files = list(_files(entry.path))
            found.setdefault(_name(entry), []).extend(filter(_is_image, files))
            others += [path for path in files if not _is_image(path) and not path.endswith("_boxes.txt")]
        elif _is_image(entry.path):
            others.append(entry.path)
    return found


def _find_images(root: Path, cache: Path | None, checked: bool, notes: list[str]) -> BySplit:
    """Return the images of each split, by their class. `checked` means that the user has listed the classes."""
    top = _entries_without_results(root, cache)
    folders = _split_folders(root, [entry for entry in top if entry.is_dir()], checked, notes)
    found: BySplit = {}
    others: list[str] = []
    for split in sorted(folders, key=lambda split: split != "train"):  # the others are compared with train
        folder = folders[split]
        entries = top if folder == str(root) else _entries(folder)
        inner = [entry for entry in entries if entry.is_dir()]
        if not checked:
            _refuse_shared_subfolders(folder, inner)
        known = {name.casefold() for name in found.get("train", ())}
        loose = [entry.path for entry in entries if _is_image(entry.path)]
        if loose and not inner and (split == "train" or _NO_CLASS in known):
            found[split] = {_NO_CLASS: loose}
            continue
        shares_no_folder = split != "train" and not known & _inner_names(folder)
        tables = [entry.path for entry in entries if entry.name.lower().endswith("_annotations.txt")]
        tabled = shares_no_folder and tables
        foreign = shares_no_folder and _NO_CLASS not in known
        images = _annotated(folder, tables[0], split) if tabled else _by_class(entries, others)
        if not any(images.values()):
            raise ParingError(f"{folder} has no images in class folders, such as {Path(folder, 'cat', '1.jpg')}")
        if foreign and split == "test" and not tabled and len(inner) == 1:
            notes.append(f"{inner[0].path} is not one of the classes, so that split has no labels and was left out.")
        elif foreign and not known & {name.casefold() for name in images}:
            raise ParingError(
                f"{folder} shares no class with train: it has {name_some(images, 3)}, "
                f"and train has {name_some(found['train'], 3)}"
            )
        else:
            found[split] = images
    if others:
        notes.append(_LEFT_OUT.format(name_some(others, 3)))
    return found


def _all_images(root: Path, cache: Path | None) -> BySplit:
    """Return the images of each split, at any depth and without their classes."""
    top = _entries_without_results(root, cache)
    splits = {entry.path: _SPLITS.get(entry.name.lower()) for entry in top if entry.is_dir()}
    if not _has_train_and_another(splits.values()):
        splits = {entry.path: "train" for entry in top}
    found: dict[str, list[str]] = {}
    for path, split in splits.items():
        if split:
            files = _files(path) if os.path.isdir(path) else [path]
            found.setdefault(split, []).extend(filter(_is_image, files))
    if not found.get("train"):
        raise ParingError(f"{root} holds no images")
    return {split: {_NO_CLASS: paths} for split, paths in found.items() if paths}


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise ParingError(f"data.root={root} is not a folder")


def _check_classes(root: Path, listing: Listing, present: list[str], train: ByClass) -> None:
    """Refuse a listing's classes unless they fit the `present` class folders. Note those with no training image."""
    if unlisted := sorted(set(present) - set(listing.classes)):
        raise ParingError(f"data.classes lacks {name_some(unlisted)}, which {root} has")
    if len(listing.classes) < 2 and present:
        raise ParingError(f"{root} has one class only: {listing.classes[0]}")
    spellings = {name.casefold(): name for name in train}
    untrained = [name for name in present if not train.get(name)]
    for name in untrained:
        if name not in train and name.casefold() in spellings:
            raise ParingError(f"the class {name!r} is spelled {spellings[name.casefold()]!r} in train; rename one")
    if untrained and len(listing.classes) == len(present) and _NO_CLASS not in train:
        listing.notes.append(f"These classes have no training image: {name_some(untrained)}.")


def list_folder(
    root: Path,
    *,
    classes: ListedClasses = None,
    cache: Path | None = None,
    known: KnownClasses = lambda _: None,
    labelled: bool = True,
) -> Listing:
    """List the images of a folder, with their labels and their splits.

    Classes are the sorted names of all splits together, so a class missing from one shifts no label.
    `classes` gives them another order. The folder that holds Paring's `cache` is no class.
    Images that lie in no class folder get the label -1, which needs `classes` or `known` ones; these may be empty.
    Unless `labelled`, all images get it, in whatever folders they lie.
    """
    require_folder(root)
    listing = Listing()
    splits = _find_images(root, cache, classes is not None, listing.notes) if labelled else _all_images(root, cache)

    # An empty class folder keeps its place, since a trained head counts it.
    present = sorted(set(chain(*splits.values())) - {_NO_CLASS})
    given = known(present) if classes is None else [unicodedata.normalize("NFC", name) for name in classes]
    listing.classes = present if given is None else given
    if given is None and _NO_CLASS in splits["train"]:
        folder = Path(splits["train"][_NO_CLASS][0]).parent
        raise ParingError(
            f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}; each split needs one folder "
            "for each class. Images without labels need a pretrained model, or weights= and data.classes."
        )
    _check_classes(root, listing, present, splits["train"])
    if classes is not None and set(listing.classes[1:]) == set(present):
        raise ParingError(
            f"data.classes starts with {listing.classes[0]!r}, which has no folder. If that is a heading, remove it, "
            "since it would shift every label by one. If it is a class, give it an empty folder."
        )
    labels = {name: label for label, name in enumerate(listing.classes)} | {_NO_CLASS: -1}
    for split in ("train", "test", "val"):
        for name, paths in sorted(splits.get(split, {}).items()):
            listing.paths += paths
            listing.labels += [labels[name]] * len(paths)
            listing.splits += [split] * len(paths)
    return listing


def held_out(splits: Mapping[str, Part]) -> Part:
    """Return the split to score: `test`, or else `val`, or else the only one."""
    return splits[next(name for name in ("test", "val", *splits) if name in splits)]


def labelled_images(root: Path, notes: list[str]) -> ByClass:
    """Return the images of each class folder of `root`, or of its `held_out` split. One class is enough."""
    require_folder(root)
    top = _subfolders(root)
    splits = {_SPLITS.get(entry.name.lower()) for entry in top if _subfolders(entry.path)} - {None}
    if "train" in splits or (len(top) > 1 and not splits):
        images = held_out(_find_images(root, None, False, notes))
    else:
        folders = {str(_SPLITS.get(entry.name.lower())): entry.path for entry in top}
        others: list[str] = []
        images = _by_class(_entries(held_out(folders) if splits else root), others)
        if others:
            notes.append(_LEFT_OUT.format(name_some(others, 3)))
    found = {name: paths for name, paths in images.items() if paths}
    if not found or _NO_CLASS in found:
        raise ParingError(
            f"{root} has no images in class folders, such as {root / 'cat' / '1.jpg'}. "
            "For images without labels, use paring predict."
        )
    return found


def images_in(path: str) -> list[str]:
    """Return the images anywhere in a folder, or else the file itself."""
    if not os.path.isdir(path):
        return [path]
    found = list(filter(_is_image, _files(path)))
    if not found:
        raise ParingError(f"{path} holds no images")
    return found


def file_states(paths: Iterable[str]) -> str:
    """Return a digest that changes with any file's place, size or times."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(ascii(path).encode())
        with suppress(OSError):
            status = os.stat(path)
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:20]
