"""Finding the splits, classes and images of a folder.

The usual layout is `root/train/cat/1.jpg`, with `val` and `test` beside `train`. The splits may be missing, as in
`root/cat/1.jpg`, and so may the class folders, if the images have no labels. Functions that take `notes` append their
warnings for the user to that list. A `cache` is Paring's own folder, which is passed only so that it is not taken for
data. `name_some(items, n)` lists the first few items for a message.
"""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from paring.data.images.decoding import SUFFIXES
from paring.errors import ParingError, name_some
from paring.system.files import read_text
from paring.system.progress import Item

# The split that a folder of each name is. `_SPLIT_WORDS` has the words that are looked for within a longer name.
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
           "test": "test", "testing": "test"}  # fmt: skip
_SPLIT_WORDS = {**_SPLITS, "dev": "val", "eval": "val"}
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin")
_NO_CLASS = ""  # stands for the class of images that have no label
Entry = os.DirEntry[str]
ByClass = dict[str, list[str]]
"""The paths of the images of each class."""
BySplit = dict[str, ByClass]
"""The images of each split, by their class."""
SplitOfFolder = dict[str, str | None]
"""The split that each folder is, by the folder's path, or None for one that is no split."""
ListedClasses = Sequence[str] | None
"""The classes that the user has listed in `data.classes`, if any."""
KnownClasses = Callable[[Sequence[str]], list[str] | None]
"""Given the class folders' names, returns all the classes of a model that already has those classes, or else None."""


class Listing(NamedTuple):
    """The images of a folder. `paths`, `labels` and `splits` have an entry for each image."""

    classes: list[str]
    paths: list[str]
    labels: list[int]
    splits: list[str]
    notes: list[str]


def _name(entry: Entry) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents apart from their letters


def plain_name(name: str) -> str:
    """Return a class's name without what differs between a folder's and a model's spelling of it."""
    # Case, underscores and the encoding of accents are what may differ.
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")


def _entries(folder: str | Path) -> list[Entry]:
    """Return what a folder holds, sorted by name, without hidden files and what other programs leave behind."""
    try:
        with os.scandir(folder) as found:
            entries = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _CLUTTER]
    except OSError as error:
        raise ParingError(f"cannot list {folder}: {error.strerror}") from error
    entries.sort(key=_name)
    for entry in entries:  # a broken link to an image is reported later, with all the other unreadable images
        if entry.is_symlink() and not _is_image(entry.name) and not os.path.exists(entry.path):
            raise ParingError(f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist")
    return entries


def _split_named_exactly(entry: Entry) -> str | None:
    return _SPLITS.get(entry.name.lower())


def _subfolders(folder: str | Path) -> list[Entry]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _subfolder_names(folder: str | Path) -> set[str]:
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
    """Return whether this folder holds Paring's cache or its runs, as a subfolder may when `data.root=.` is set."""
    if cache and cache.resolve().is_relative_to(folder):
        return True
    if any(_is_image(entry.name) for entry in _entries(folder)):
        return False
    # Each run's folder holds a run.json.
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
    # Put a space before each capital that follows a small letter, so that TestImages is two words.
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    # A word may end in "set" or "data", as trainset and testdata do.
    splits = {_SPLIT_WORDS.get(re.sub(r"(set|data)$", "", word)) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_of_folders(folders: Iterable[str]) -> str:
    """Return the first split that one of a path's folders mentions, or else `train`."""
    for folder in folders:
        if split := split_named_within(folder):
            return split
    return "train"


def _has_train_and_another(splits: Iterable[str | None]) -> bool:
    distinct = {split for split in splits if split is not None}
    return "train" in distinct and len(distinct) > 1


def _confirmed_guesses(named: SplitOfFolder, guessed: SplitOfFolder) -> SplitOfFolder:
    """Return the split of each folder whose guessed split is confirmed by the classes in it.

    `named` has the split that each folder's name is exactly, and `guessed` the split that the name mentions. A name
    that only mentions a split may be a class, like test_tube. So a guess counts only if the folder shares a class
    folder with the training folder, which must have at least two and is then returned too.
    """
    # A folder that is named exactly as the training split goes before one that only mentions it.
    train = next((path for splits in (named, guessed) for path in splits if splits[path] == "train"), None)
    if train is None:
        return {}
    classes = _subfolder_names(train)
    confirmed = [path for path in guessed if guessed[path] not in (None, "train") and _subfolder_names(path) & classes]
    if confirmed and len(classes) > 1:
        return {path: guessed[path] for path in (train, *confirmed)}
    return {}


def _split_folders(root: Path, folders: list[Entry], classes_listed: bool, notes: list[str]) -> dict[str, str]:
    """Return the folder of each split. If the `folders` in `root` are classes, `root` itself is the training split.

    `classes_listed` means that the user has listed the classes, so folders that look like splits may be classes.
    """
    # For each folder, `named` has the split that its name is, and `guessed` also one that its name only mentions.
    named = {_unwrapped(entry.path): _split_named_exactly(entry) for entry in folders}
    guessed = {path: split or split_named_within(Path(path).name) for path, split in named.items()}
    if not _has_train_and_another(named.values()):
        named |= _confirmed_guesses(named, guessed)
    splits: dict[str, str] = {}
    for path, split in named.items():
        # `splits` keeps the first folder of each split, so a different result means a second folder for it.
        if split and splits.setdefault(split, path) != path:
            raise ParingError(f"{splits[split]} and {path} are both the {split} split; keep one")
    # If no split holds class folders, the folders may be classes themselves, as `train` is beside `bus` and `car`.
    if not any(map(_subfolders, splits.values())):
        if len(splits) > 1:
            if "train" in splits and len(splits) == len(folders):
                return splits  # every folder is a split, of images without labels
            raise ParingError(f"the splits of {root} need one folder for each class, such as train/cat/")
        # They look like splits if their names, with at most one exception, mention splits.
        look_like_splits = _has_train_and_another(guessed.values()) and list(guessed.values()).count(None) < 2
        if look_like_splits and not classes_listed:
            raise ParingError(
                f"{name_some([entry.name for entry in folders])} in {root} look like splits, but do not hold the same "
                "class folders. Give each a folder for each class; if they are the classes, list them in data.classes."
            )
        if len(folders) == 1:
            raise ParingError(f"{root} holds one folder only; did you mean data.root={folders[0].path}?")
        return {"train": str(root)}
    if "train" not in splits:
        raise ParingError(f"{root} has {name_some([Path(path).name for path in splits.values()])} but no train folder")
    if others := [Path(path).name for path in named if path not in splits.values()]:
        notes.append(f"Folders that are no split were left out: {name_some(others)}.")
    return splits


def _refuse_shared_subfolders(parent: str, classes: Sequence[Entry]) -> None:
    """Refuse class folders that mostly have the same subfolders.

    Such folders are far more often splits or sites, with the classes inside them, than classes themselves.
    """
    subfolders = {entry.name: _subfolder_names(entry.path) for entry in classes}
    with_several = {name: names for name, names in subfolders.items() if len(names) > 1}
    counts = Counter(chain(*with_several.values()))
    shared = [name for name in counts if counts[name] > 1]
    # Several names recur, and over half of the class folders have several subfolders.
    if len(shared) > 1 and len(with_several) > len(classes) / 2:
        raise ParingError(
            f"the folders {name_some(with_several, 3)} of {parent} each hold {name_some(sorted(shared), 3)}, so it is "
            "unclear which are the classes. Name splits train, val and test, above the classes; point data.root at one "
            "folder; or list the outer folders in data.classes if they are the classes."
        )


def _by_annotated_class(folder: str, table: str) -> ByClass:
    """Return the images below `folder` by their class, which the text file `table` gives.

    Each line of that file starts with an image's name and its class. Tiny-ImageNet's `val` is laid out like this.
    """
    class_of: dict[str, str] = {}
    for line in read_text(Path(table)).splitlines():
        # The cells are separated by a tab, a comma, a semicolon or spaces.
        image, *cells = re.split(r"\s*[\t,;]\s*|\s+", line.strip())
        if cells and class_of.setdefault(image.casefold(), cells[0]) != cells[0]:
            raise ParingError(f"{table} gives {image} two classes")
    by_class: ByClass = {}
    for path in filter(_is_image, _files(folder)):
        name = Path(path).name
        if name.casefold() not in class_of:
            raise ParingError(f"{table} has no line for {name}, so that image lacks a label")
        by_class.setdefault(class_of[name.casefold()], []).append(path)
    return by_class


def _by_class(entries: Iterable[Entry], notes: list[str]) -> ByClass:
    """Return the images in each class folder among `entries`.

    Add a note on the images that are in no class folder, and the files in class folders that are not images.
    """
    by_class: ByClass = {}
    left_out = []
    for entry in entries:
        if entry.is_dir():
            files = list(_files(entry.path))
            by_class.setdefault(_name(entry), []).extend(filter(_is_image, files))
            # Tiny-ImageNet has a file of boxes in each class folder, which is not worth a note.
            left_out += [path for path in files if not _is_image(path) and not path.endswith("_boxes.txt")]
        elif _is_image(entry.path):
            left_out.append(entry.path)
    if left_out:
        notes.append(f"Files that are not images, or in no class, were left out: {name_some(left_out, 3)}.")
    return by_class


def _find_images(root: Path, cache: Path | None, classes_listed: bool, notes: list[str]) -> BySplit:
    """Return the images of each split, by their class. `classes_listed` means that the user has listed the classes."""
    root_entries = _entries_without_results(root, cache)
    folders = _split_folders(root, [entry for entry in root_entries if entry.is_dir()], classes_listed, notes)
    by_split: BySplit = {}
    for split in sorted(folders, key=lambda split: split != "train"):  # train first, as the rest are compared with it
        folder = folders[split]
        entries = root_entries if folder == str(root) else _entries(folder)
        subfolders = [entry for entry in entries if entry.is_dir()]
        if not classes_listed:
            _refuse_shared_subfolders(folder, subfolders)
        train_classes = set(map(str.casefold, by_split.get("train", ())))
        loose_images = [entry.path for entry in entries if _is_image(entry.path)]
        # A split has no labels if its images lie directly in it. Other splits may lack labels only if train does.
        if loose_images and not subfolders and (split == "train" or _NO_CLASS in train_classes):
            by_split[split] = {_NO_CLASS: loose_images}
            continue
        # A held-out split that has none of train's class folders may list its labels in a text file instead.
        shares_no_folder = split != "train" and not train_classes & _subfolder_names(folder)
        annotation_files = [entry.path for entry in entries if entry.name.lower().endswith("_annotations.txt")]
        is_annotated = shares_no_folder and len(annotation_files) > 0
        # Sharing no folder is suspect only if train has classes at all.
        lacks_train_folders = shares_no_folder and _NO_CLASS not in train_classes
        images = _by_annotated_class(folder, annotation_files[0]) if is_annotated else _by_class(entries, notes)
        if not any(images.values()):
            raise ParingError(f"{folder} has no images in class folders, such as {Path(folder, 'cat', '1.jpg')}")
        # A test split with one unknown folder, such as test/images/, has no labels.
        if lacks_train_folders and split == "test" and not is_annotated and len(subfolders) == 1:
            notes.append(
                f"{subfolders[0].path} is not one of the classes, so that split has no labels and was left out."
            )
        elif lacks_train_folders and train_classes.isdisjoint(map(str.casefold, images)):
            raise ParingError(
                f"{folder} shares no class with train: it has {name_some(images, 3)}, "
                f"and train has {name_some(by_split['train'], 3)}"
            )
        else:
            by_split[split] = images
    return by_split


def _all_images(root: Path, cache: Path) -> BySplit:
    """Return the images of each split, at any depth and without their classes."""
    root_entries = _entries_without_results(root, cache)
    has_splits = _has_train_and_another(_split_named_exactly(entry) for entry in root_entries if entry.is_dir())
    by_split: BySplit = {split: {_NO_CLASS: []} for split in _SPLITS.values()}
    for entry in root_entries:
        split = _split_named_exactly(entry) if has_splits else "train"
        if split:
            files = _files(entry.path) if entry.is_dir() else [entry.path]
            by_split[split][_NO_CLASS] += filter(_is_image, files)
    if not by_split["train"][_NO_CLASS]:
        raise ParingError(f"{root} holds no images")
    return by_split


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise ParingError(f"data.root={root} is not a folder")


def _check_classes(root: Path, classes: list[str], present: list[str], train: ByClass, notes: list[str]) -> None:
    """Refuse classes that do not fit `present`, the names of the class folders. Note those without training images."""
    if unlisted := sorted(set(present) - set(classes)):
        raise ParingError(f"data.classes lacks {name_some(unlisted)}, which {root} has")
    if len(classes) < 2 and present:
        raise ParingError(f"{root} has one class only: {classes[0]}")
    spellings = {name.casefold(): name for name in train}  # to find a class that differs only in letter case
    untrained = [name for name in present if not train.get(name)]
    for name in untrained:
        if name not in train and name.casefold() in spellings:
            raise ParingError(f"the class {name!r} is spelled {spellings[name.casefold()]!r} in train; rename one")
    every_class_has_folder = len(classes) == len(present)
    train_has_labels = _NO_CLASS not in train
    if untrained and every_class_has_folder and train_has_labels:
        notes.append(f"These classes have no training image: {name_some(untrained)}.")


def list_folder(
    root: Path, listed: ListedClasses, cache: Path, known: KnownClasses, *, labelled: bool = True
) -> Listing:
    """List the images of a folder, with their labels and their splits.

    The classes are the sorted names of the class folders in all splits together, so a class that is missing from one
    split shifts no label. `listed`, or else what `known` returns, replaces that list. The folder that holds Paring's
    `cache` is not taken for a class.

    Images that lie in no class folder get the label -1. That is allowed only if `listed` or `known` gives a list of
    classes, which may be empty. If `labelled` is false, all images get the label -1, whatever folders they lie in.
    """
    require_folder(root)
    notes: list[str] = []
    by_split = _find_images(root, cache, listed is not None, notes) if labelled else _all_images(root, cache)
    train = by_split["train"]

    # An empty class folder keeps its place, since a trained head counts it.
    present = sorted(set(chain(*by_split.values())) - {_NO_CLASS})
    classes = known(present) if listed is None else [unicodedata.normalize("NFC", name) for name in listed]
    if classes is None:
        if _NO_CLASS in train:
            folder = Path(train[_NO_CLASS][0]).parent
            raise ParingError(
                f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}; each split needs one "
                "folder for each class. Images without labels need a pretrained model, or weights= and data.classes."
            )
        classes = present
    _check_classes(root, classes, present, train, notes)
    # Every listed class but the first has a folder, as when a file of class names starts with a heading.
    if listed is not None and set(classes[1:]) == set(present):
        raise ParingError(
            f"data.classes starts with {classes[0]!r}, which has no folder. If that is a heading, remove it, "
            "since it would shift every label by one. If it is a class, give it an empty folder."
        )
    label_of = {name: label for label, name in enumerate(classes)}
    paths, labels, splits = [], [], []
    for split in ("train", "test", "val"):
        for name, images in sorted(by_split.get(split, {}).items()):
            paths += images
            labels += [-1 if name == _NO_CLASS else label_of[name]] * len(images)
            splits += [split] * len(images)
    return Listing(classes, paths, labels, splits, notes)


def held_out(splits: Mapping[str, Item]) -> Item:
    """Return the split to score: `test`, or else `val`, or else the only one."""
    return splits[next(name for name in ("test", "val", *splits) if name in splits)]


def labelled_images(root: Path, notes: list[str]) -> ByClass:
    """Return the images to score, by their class. One class is enough.

    If `root` has splits, they are the images of the split that `held_out` chooses.
    """
    require_folder(root)
    subfolders = _subfolders(root)
    # A folder counts as a split only if it holds class folders.
    splits = {}
    for entry in subfolders:
        name = _split_named_exactly(entry)
        if name and _subfolders(entry.path):
            splits[name] = entry.path
    if "train" in splits or (len(subfolders) > 1 and not splits):  # `root` is laid out as for training
        images = held_out(_find_images(root, cache=None, classes_listed=False, notes=notes))
    else:
        # `root` has held-out splits but no train, or it has at most one class folder.
        images = _by_class(_entries(held_out(splits) if splits else root), notes)
    by_class = {name: paths for name, paths in images.items() if paths}
    if not by_class or _NO_CLASS in by_class:
        raise ParingError(
            f"{root} has no images in class folders, such as {root / 'cat' / '1.jpg'}. "
            "For images without labels, use paring predict."
        )
    return by_class


def images_in(path: str) -> list[str]:
    """Return the images anywhere in a folder, or else the file itself."""
    if not os.path.isdir(path):
        return [path]
    found = list(filter(_is_image, _files(path)))
    if not found:
        raise ParingError(f"{path} holds no images")
    return found


def file_states(paths: Iterable[str]) -> str:
    """Return a digest that changes whenever the path, the size or the timestamps of any of these files do."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(ascii(path).encode())
        with suppress(OSError):
            status = os.stat(path)
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:20]
