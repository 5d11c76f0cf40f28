"""Finding the splits, classes and images of a folder."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from paring.data.images.decoding import SUFFIXES
from paring.errors import ParingError, name_some
from paring.system.files import read_text

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
           "test": "test", "testing": "test"}  # fmt: skip
_LOOSE_SPLITS = {**_SPLITS, "dev": "val", "eval": "val"}
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin")
_NO_CLASS = ""
_LEFT_OUT = "Files that are not images, or in no class, were left out: {}."
Part = TypeVar("Part")
KnownClasses = Callable[[Sequence[str]], list[str] | None]
"""From the class folders' names to all the classes of a model that has those already."""


@dataclass
class Listing:
    classes: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _name(entry: os.DirEntry[str]) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents apart from their letters


def plain_name(name: str) -> str:
    """A class's name, without what differs between a folder's and a model's spelling of it."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            entries = sorted((e for e in found if e.name[0] != "." and e.name.lower() not in _CLUTTER), key=_name)
    except OSError as error:
        raise ParingError(f"cannot list {folder}: {error.strerror}") from error
    for entry in entries:  # a link to an image is left to the check that names every unreadable file
        if entry.is_symlink() and not _is_image(entry.name) and not os.path.exists(entry.path):
            raise ParingError(f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist")
    return entries


def _subfolders(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _inner_names(folder: str | Path) -> set[str]:
    return {_name(entry).casefold() for entry in _subfolders(folder)}


def _files(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) not in above:  # a link may lead back up
        for entry in _entries(folder):
            yield from _files(entry.path, above | {real}) if entry.is_dir() else [entry.path]


def _is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _holds_results(folder: Path, own: Collection[Path]) -> bool:
    """Whether Paring writes, or has written, its runs or its cache here, as under `data.root=.`."""
    records = (path for pattern in ("", "*/", "*/*/") for path in folder.glob(f"{pattern}run.json"))
    return any(path.is_relative_to(folder) for path in own) or (
        not any(_is_image(entry.name) for entry in _entries(folder)) and any(records)
    )


def _unwrapped(folder: str) -> str:
    """Archives often unpack to `training_set/training_set/`."""
    inner = _subfolders(folder)
    return (
        inner[0].path
        if len(inner) == 1 and inner[0].name == Path(folder).name and _subfolders(inner[0].path)
        else folder
    )


def split_named_within(name: str) -> str | None:
    """As in training_set, TestImages, seg_train and val2017."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {_LOOSE_SPLITS.get(re.sub(r"(set|data)$", "", word)) for word in words} - {None}
    return found.pop() if len(found) == 1 else None


def _split_folders(root: Path, folders: list[os.DirEntry[str]], checked: bool, notes: list[str]) -> dict[str, str]:
    named = {_unwrapped(entry.path): _SPLITS.get(entry.name.lower()) for entry in folders}
    guessed = {path: split or split_named_within(Path(path).name) for path, split in named.items()}
    # Such a name may be a class's, like test_tube, so it counts only beside a training folder with its classes.
    if not {"train"} < set(named.values()) - {None}:
        exact = [path for path, split in named.items() if split == "train"]
        for train in (exact or [path for path, split in guessed.items() if split == "train"])[:1]:
            alike = [p for p in named if guessed[p] not in (None, "train") and _inner_names(p) & _inner_names(train)]
            named |= {path: guessed[path] for path in (train, *alike) if alike and len(_inner_names(train)) > 1}
    splits: dict[str, str] = {}
    for path, split in named.items():
        if split and splits.setdefault(split, path) != path:
            raise ParingError(f"{splits[split]} and {path} are both the {split} split; keep one")
    if not any(map(_subfolders, splits.values())):  # so `train` beside `bus` and `car` is a class
        if len(splits) > 1 and "train" in splits and len(splits) == len(folders):
            return splits
        if len(splits) > 1:
            raise ParingError(f"the splits of {root} need one folder for each class, such as train/cat/")
        if not checked and {"train"} < set(guessed.values()) - {None} and list(guessed.values()).count(None) < 2:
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


def _refuse_shared_subfolders(parent: str, classes: Sequence[os.DirEntry[str]]) -> None:
    """Folders that all hold the same folders are far more often splits or sites than classes."""
    inner = {entry.name: names for entry in classes if len(names := _inner_names(entry.path)) > 1}
    shared = [name for name, count in Counter(n for names in inner.values() for n in names).items() if count > 1]
    if len(shared) > 1 and 2 * len(inner) > len(classes):
        raise ParingError(
            f"the folders {name_some(inner, 3)} of {parent} each hold {name_some(sorted(shared), 3)}, so it is unclear "
            "which are the classes. Name splits train, val and test, above the classes; point data.root at one "
            "folder; or list the outer folders in data.classes if they are the classes."
        )


def _annotated(folder: str, split: str) -> dict[str, list[str]]:
    """Tiny-ImageNet's `val`: one folder of images, and a text file whose lines start with an image and its class."""
    table = next(e.path for e in _entries(folder) if e.name.lower().endswith("_annotations.txt"))
    rows = [re.split(r"\s*[\t,;]\s*|\s+", line.strip()) for line in read_text(Path(table)).splitlines()]
    classes: dict[str, str] = {}
    for image, label in (row[:2] for row in rows if len(row) > 1):
        if classes.setdefault(image.casefold(), label) != label:
            raise ParingError(f"{table} gives {image} two classes")
    found: dict[str, list[str]] = {}
    for path in filter(_is_image, _files(folder)):
        if (name := classes.get(Path(path).name.casefold())) is None:
            raise ParingError(f"{table} has no line for {Path(path).name}, so the {split} split lacks a label")
        found.setdefault(name, []).append(path)
    return found


def _by_class(entries: Iterable[os.DirEntry[str]], others: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in entries:
        if entry.is_dir():
            files = list(_files(entry.path))
            found.setdefault(_name(entry), []).extend(filter(_is_image, files))
            others += [path for path in files if not _is_image(path) and not path.endswith("_boxes.txt")]
        elif _is_image(entry.path):
            others.append(entry.path)
    return found


def _find_images(root: Path, own: Collection[Path], checked: bool, notes: list[str]) -> dict[str, dict[str, list[str]]]:
    top = [entry for entry in _entries(root) if not (entry.is_dir() and _holds_results(Path(entry.path), own))]
    folders, others = _split_folders(root, [entry for entry in top if entry.is_dir()], checked, notes), list[str]()
    found: dict[str, dict[str, list[str]]] = {}
    for split, folder in sorted(folders.items(), key=lambda item: item[0] != "train"):
        entries = top if folder == str(root) else _entries(folder)
        inner = [entry for entry in entries if entry.is_dir()]
        if not checked:
            _refuse_shared_subfolders(folder, inner)
        known = {name.casefold() for name in found.get("train", ())}
        foreign = split != "train" and not known & _inner_names(folder)
        tabled = foreign and any(entry.name.lower().endswith("_annotations.txt") for entry in entries)
        loose = [entry.path for entry in entries if not inner and _is_image(entry.path)]
        if loose and (split == "train" or _NO_CLASS in known):
            found[split] = {_NO_CLASS: loose}
            continue
        foreign = foreign and _NO_CLASS not in known
        images = _annotated(folder, split) if tabled else _by_class(entries, others)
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


def _all_images(root: Path, own: Collection[Path]) -> dict[str, dict[str, list[str]]]:
    """Return the images of each split, at any depth and without their classes."""
    top = [entry for entry in _entries(root) if not (entry.is_dir() and _holds_results(Path(entry.path), own))]
    named = {entry.path: _SPLITS.get(entry.name.lower()) if entry.is_dir() else None for entry in top}
    divided, found = {"train"} < set(named.values()) - {None}, dict[str, list[str]]()
    for path, split in ((path, split) for path, split in named.items() if split or not divided):
        files = _files(path) if os.path.isdir(path) else [path]
        found.setdefault(split if divided and split else "train", []).extend(filter(_is_image, files))
    if not found.get("train"):
        raise ParingError(f"{root} holds no images")
    return {split: {_NO_CLASS: paths} for split, paths in found.items() if paths}


def list_folder(
    root: Path,
    *,
    classes: Sequence[str] | None = None,
    own: Collection[Path] = (),
    known: KnownClasses = lambda _: None,
    labelled: bool = True,
) -> Listing:
    """Classes are the sorted names of all splits together, so a class missing from one shifts no label.

    `classes` gives them another order. `own` are the folders that Paring writes to, which are no classes.
    Images that lie in no class folder get the label -1, which needs `classes` or `known` ones; these may be empty.
    Unless `labelled`, all images get it, in whatever folders they lie.
    """
    if not root.is_dir():
        raise ParingError(f"data.root={root} is not a folder")
    listing = Listing()
    own = [path.resolve() for path in own]
    splits = _find_images(root, own, classes is not None, listing.notes) if labelled else _all_images(root, own)
    found = {(split, name): paths for split, images in splits.items() for name, paths in images.items()}

    # An empty class folder keeps its place, since a trained head counts it.
    present = sorted({name for _, name in found} - {_NO_CLASS})
    given = known(present) if classes is None else [unicodedata.normalize("NFC", name) for name in classes]
    listing.classes = present if given is None else given
    if given is None and _NO_CLASS in splits["train"]:
        folder = Path(splits["train"][_NO_CLASS][0]).parent
        raise ParingError(
            f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}; each split needs one folder "
            "for each class. Images without labels need a pretrained model, or weights= and data.classes."
        )
    if unlisted := sorted(set(present) - set(listing.classes)):
        raise ParingError(f"data.classes lacks {name_some(unlisted)}, which {root} has")
    if len(listing.classes) < 2 and present:
        raise ParingError(f"{root} has one class only: {listing.classes[0]}")
    trained = {name.casefold(): name for name in splits["train"]}
    untrained = [name for name in present if not found.get(("train", name))]
    for name in untrained:
        if trained.get(name.casefold(), name) != name and ("train", name) not in found:
            raise ParingError(f"the class {name!r} is spelled {trained[name.casefold()]!r} in train; rename one")
    if untrained and len(listing.classes) == len(present) and _NO_CLASS not in splits["train"]:
        listing.notes.append(f"These classes have no training image: {name_some(untrained)}.")
    if classes is not None and set(listing.classes[1:]) == set(present):
        raise ParingError(
            f"data.classes starts with {listing.classes[0]!r}, which has no folder. If that is a heading, remove it, "
            "since it would shift every label by one. If it is a class, give it an empty folder."
        )
    labels = {name: label for label, name in enumerate(listing.classes)} | {_NO_CLASS: -1}
    for split, name in sorted(found, key=lambda key: (key[0] != "train", key)):
        listing.paths += found[split, name]
        listing.labels += [labels[name]] * len(found[split, name])
        listing.splits += [split] * len(found[split, name])
    return listing


def held_out(splits: Mapping[str, Part]) -> Part:
    """The split to score: `test`, or else `val`, or else the only one."""
    return splits[next(name for name in ("test", "val", *splits) if name in splits)]


def labelled_images(root: Path, notes: list[str]) -> dict[str, list[str]]:
    """The images of each class folder of `root`; where it has splits, of `test` or else `val`. One class is enough."""
    if not root.is_dir():
        raise ParingError(f"data.root={root} is not a folder")
    top, others = _subfolders(root), list[str]()
    splits = {_SPLITS.get(entry.name.lower()) for entry in top if _subfolders(entry.path)} - {None}
    if "train" in splits or (len(top) > 1 and not splits):
        parts = _find_images(root, [], False, notes)
    else:
        folders = {str(_SPLITS.get(entry.name.lower())): entry.path for entry in top} if splits else {"test": str(root)}
        parts = {split: _by_class(_entries(folder), others) for split, folder in folders.items()}
    if others:
        notes.append(_LEFT_OUT.format(name_some(others, 3)))
    found = {name: paths for name, paths in held_out(parts).items() if paths}
    if not found or _NO_CLASS in found:
        raise ParingError(
            f"{root} has no images in class folders, such as {root / 'cat' / '1.jpg'}. "
            "For images without labels, use paring predict."
        )
    return found


def images_in(path: str) -> list[str]:
    """A file itself, or the images anywhere in a folder."""
    if not os.path.isdir(path):
        return [path]
    if not (found := list(filter(_is_image, _files(path)))):
        raise ParingError(f"{path} holds no images")
    return found


def file_states(paths: Iterable[str]) -> str:
    """A digest that changes with any file's place, size or times."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(ascii(path).encode())
        with suppress(OSError):
            status = os.stat(path)
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:20]
