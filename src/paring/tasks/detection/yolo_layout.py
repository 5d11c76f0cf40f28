"""Reading boxes in the YOLO layout.

A YAML file, called the description here, names the classes and says which images there are. The path of each image's
label file follows from the image's own path.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from paring.data.images.folders import split_named_within
from paring.errors import ParingError, name_some
from paring.system.files import PlainData, read_mapping, read_text
from paring.tasks.detection.annotated import (
    Annotations,
    Box,
    Images,
    Splits,
    files_in,
    filled_lines,
    listed_splits,
    nearest,
    split_by_folder,
    split_in,
)

_NAME_FILES = ("obj.names", "classes.txt", "_darknet.labels")
_USUAL_DESCRIPTIONS = ("data.yaml", "data.yml", "dataset.yaml")
_RESULTS = "runs"  # where Ultralytics saves its predictions and plots
_MOST_CLASSES = 100_000
_LARGEST_SHARE = 2  # a coordinate above this cannot be a share of the image's side


def is_description(path: Path) -> bool:
    """Return whether this is the YAML file of a YOLO data set. A model's YAML file has `nc` too, but no splits."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    keys = set(re.findall(r"^(\w+)\s*:", read_text(path), re.MULTILINE))
    return path.name.lower() in _USUAL_DESCRIPTIONS or bool(keys & {"names", "nc"} and keys & {"train", "val"})


def _is_name_file(path: Path) -> bool:
    """Return whether this is a plain list of the classes' names."""
    return path.name.lower() in _NAME_FILES


def _is_result(path: Path, root: Path) -> bool:
    return _RESULTS in path.relative_to(root).parts


def _description_in(root: Path) -> Path | None:
    """Return the file that names the classes, or None if there is none.

    The file nearest to the root wins. At equal depth a YAML file wins over a plain list of names, and a usual file name
    over any other.
    """

    def rank(path: Path) -> tuple[int, bool, bool]:
        return len(path.parts), _is_name_file(path), path.name.lower() not in _USUAL_DESCRIPTIONS

    files = (path for path in files_in(root, ".yaml", ".yml", *_NAME_FILES) if not _is_result(path, root))
    ranked = sorted((path for path in files if _is_name_file(path) or is_description(path)), key=rank)
    if len(ranked) > 1:
        best, second = ranked[:2]
        if rank(best) == rank(second) and best.name.lower() not in _NAME_FILES + _USUAL_DESCRIPTIONS:
            raise ParingError(f"both {best} and {second} describe a data set; name the one to use data.yaml")
    return next(iter(ranked), None)


def _names_in(path: Path, described: PlainData) -> dict[int, str]:
    """Return each class's name by its number, from a list of names or from the YAML file's content, `described`."""
    if _is_name_file(path):
        return dict(enumerate(filled_lines(path)))
    if names := described.get("names"):
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(number): str(name) for number, name in numbered}
    count = int(described.get("nc") or 0)
    if not 0 < count <= _MOST_CLASSES:
        raise ParingError(f"{path} needs `names`, or else `nc` with a number of classes up to {_MOST_CLASSES:,}")
    return {number: f"class_{number}" for number in range(count)}


def _located(place: str, base: str, path: Path, root: Path) -> Path | None:
    """Return the folder or file that the YAML file at `path` means by `place`, or None if there is none.

    `base` is the value of the YAML file's key `path`, to which `place` is relative. Both may have been written on
    another machine, so leading folders are dropped one by one until the rest exists here.
    """
    parts = [part for part in PureWindowsPath(base, place).parts if part != ".." and not part.endswith("\\")]
    names_split = any(map(split_named_within, PureWindowsPath(place).parts[-2:]))
    for start in range(len(parts)):
        for folder in (path.parent, root):
            candidate = folder.joinpath(*parts[start:])
            # A bare `images` folder may hold every split. So if `place` names a split, the candidate must name one too.
            if candidate.exists() and (split_in(candidate, root) or not names_split):
                return candidate
    return None if parts else path.parent


def _declared_places(described: PlainData) -> list[tuple[str, Any]]:
    """Return (split, place) for each folder or list of images that the YAML file names, with training first."""
    places: list[tuple[str, Any]] = []
    for split in ("train", "val", "test"):
        for key, value in described.items():
            if value and split_named_within(key) == split:
                places += [(split, place) for place in (value if isinstance(value, list) else [value])]
    return places


def _declared_splits(path: Path, described: PlainData, images: Images, root: Path, notes: list[str]) -> Splits:
    """Return the split of each image that the YAML file names.

    An image that is named for several splits goes only to the first of train, val and test.
    """
    splits: Splits = {}
    for split, place in _declared_places(described):
        located = _located(str(place), str(described.get("path") or ""), path, root)
        if located is None:
            notes.append(f"{path.name} gives {place} for {split}, which is not in {root}.")
            continue
        if located.is_file():
            members = list(listed_splits({located: split}, images, root))
        else:
            members = [image for image in chain(*images.values()) if image.is_relative_to(located)]
        # This both assigns the images that have no split yet, and counts those that are in an earlier split.
        if shared := sum(splits.setdefault(image, split) != split for image in members):
            notes.append(f"{shared:,} images that {path.name} gives for {split} stay in an earlier split alone.")
    if not splits:
        raise ParingError(f"none of the images that {path} names is in {root}; correct its `train` and `val`")
    return splits


def _splits_by_name(path: Path, images: Images, root: Path) -> Splits:
    """Return the split of every image, from lists such as train.txt beside `path`, or else from its folder's name."""
    lists = {}
    for text in files_in(root, ".txt"):
        split = split_named_within(text.stem)
        if split and text.parent == path.parent and text.stem.lower() not in images:
            lists[text] = split
    by_folder = {image: split_by_folder(image, root) for image in chain(*images.values())}
    return by_folder | listed_splits(lists, images, root)


def _usual_places(image: Path) -> Iterator[Path]:
    """Yield the usual paths of an image's label file, in lower case.

    The first has `labels` in place of the last `images` folder, if the image lies in one. The other is beside the
    image.
    """
    parts = [part.lower() for part in image.with_suffix(".txt").parts]
    if "images" in parts:
        last = len(parts) - 1 - parts[::-1].index("images")
        yield Path(*parts[:last], "labels", *parts[last + 1 :])
    yield Path(*parts)


def _label_files(texts: list[Path], images: Images, root: Path) -> dict[Path, Path]:
    """Return each image's label file, chosen from the text files `texts`.

    The files are looked for in their usual places. Only if no image has one there are they matched by name.
    """
    by_place = {Path(str(text).lower()): text for text in texts}
    labels: dict[Path, Path] = {}
    for image in chain(*images.values()):
        for place in _usual_places(image):
            if place in by_place:
                labels.setdefault(image, by_place[place])
    if labels:
        return labels
    for text in by_place.values():
        owner = nearest(images[text.stem.lower()], text, root)
        if owner is not None and labels.setdefault(owner, text) != text:
            raise ParingError(f"both {labels[owner]} and {text} may be the labels of {owner}; remove one")
    return labels


def _texts_named_as(images: Images, root: Path) -> list[Path]:
    """Return the text files that have the stem of an image, and so may hold its labels."""
    return [text for text in files_in(root, ".txt") if text.stem.lower() in images and not _is_result(text, root)]


def _without_results(images: Images, root: Path) -> Images:
    kept = {stem: [image for image in paths if not _is_result(image, root)] for stem, paths in images.items()}
    return {stem: paths for stem, paths in kept.items() if paths}


def _boxes_in(file: Path, names: Mapping[int, str], path: Path, *, has_keypoints: bool) -> Iterator[Box]:
    """Yield the box or the polygon's bounds on each line of a label `file`. `path` is the file that has the `names`."""
    for line in filled_lines(file):
        # In any other line, a comma is a decimal comma.
        separated_by_commas = " " not in line or ", " in line
        number, *values = map(float, line.replace(",", " " if separated_by_commas else ".").split())
        if number not in names or len(values) < 4 or max(values) > _LARGEST_SHARE:
            raise ParingError(
                f"{file} has the line {line[:60]!r}; one needs a class of {path.name}, and shares from 0 to 1"
            )
        if len(values) > 5 and not has_keypoints:  # a polygon
            xs, ys = values[::2], values[1::2]
            corners = min(xs), min(ys), max(xs), max(ys)
        else:
            x, y, width, height = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        yield Box(names[int(number)], corners)


def read_yolo(root: Path, images: Images, found: Annotations) -> None:
    """Fill `found` from the folder's YOLO labels, if it has any. A split in which no image has labels is left out."""
    path = _description_in(root)
    if path is None:
        if _texts_named_as(images, root):
            raise ParingError(
                f"{root} has YOLO labels, but no data.yaml, nor any of {name_some(_NAME_FILES)}, to name their classes"
            )
        return
    images = _without_results(images, root)
    described = {} if _is_name_file(path) else read_mapping(path)
    labels = _label_files([text for text in _texts_named_as(images, root) if text != path], images, root)
    if not labels:
        return
    if _declared_places(described):
        splits = _declared_splits(path, described, images, root, found.notes)
    else:
        splits = _splits_by_name(path, images, root)
    labelled = {split for image, split in splits.items() if image in labels}
    if not labelled:
        raise ParingError(f"none of the images that {path} names has a label file, though others in {root} have")
    names = _names_in(path, described)
    found.declared = [names[number] for number in sorted(names)]
    found.splits = {image: split for image, split in splits.items() if split in labelled}
    for image in found.splits:
        found.boxes[image] = []
        if image in labels:
            found.boxes[image] += _boxes_in(labels[image], names, path, has_keypoints="kpt_shape" in described)
