"""Reading boxes in the YOLO layout. Its YAML file says which images there are, and their paths give the labels'."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from paring.data.images.folders import split_named_within
from paring.errors import ParingError, name_some
from paring.system.files import read_lines, read_mapping, read_text
from paring.tasks.detection.annotated import Annotations, Box, files_in, listed_splits, nearest, split_in

NAME_FILES = ("obj.names", "classes.txt", "_darknet.labels")
_USUAL_DESCRIPTIONS = ("data.yaml", "data.yml", "dataset.yaml")
_RESULTS = "runs"  # where Ultralytics saves its predictions and plots
_MOST_CLASSES = 100_000
Images = dict[str, list[Path]]


def is_description(path: Path) -> bool:
    """Return whether this is the YAML file of a YOLO data set. That of a YOLO model has `nc` too, but no images."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    keys = set(re.findall(r"^(\w+)\s*:", read_text(path), re.MULTILINE))
    return path.name.lower() in _USUAL_DESCRIPTIONS or bool(keys & {"names", "nc"} and keys & {"train", "val"})


def _is_result(path: Path, root: Path) -> bool:
    return _RESULTS in path.relative_to(root).parts


def _description_in(root: Path) -> Path | None:
    """Return the file that names the classes: the nearest to the root, and of those the one with the usual name."""

    def rank(path: Path) -> tuple[int, bool, bool]:
        return len(path.parts), path.name.lower() in NAME_FILES, path.name.lower() not in _USUAL_DESCRIPTIONS

    files = (path for path in files_in(root, ".yaml", ".yml", *NAME_FILES) if not _is_result(path, root))
    ranked = sorted((path for path in files if path.name.lower() in NAME_FILES or is_description(path)), key=rank)
    if len(ranked) > 1 and rank(ranked[0]) == rank(ranked[1]) and rank(ranked[0])[1:] == (False, True):
        raise ParingError(f"both {ranked[0]} and {ranked[1]} describe a data set; name the one to use data.yaml")
    return next(iter(ranked), None)


def _names_in(path: Path, described: Mapping[str, Any]) -> dict[int, str]:
    if path.name.lower() in NAME_FILES:
        return dict(enumerate(filter(None, map(str.strip, read_lines(path)))))
    if names := described.get("names"):
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(number): str(name) for number, name in numbered}
    if not 0 < int(described.get("nc") or 0) <= _MOST_CLASSES:
        raise ParingError(f"{path} needs `names`, or else `nc` with a number of classes up to {_MOST_CLASSES:,}")
    return {number: f"class_{number}" for number in range(int(described["nc"]))}


def _located(place: str, base: str, path: Path, root: Path) -> Path | None:
    """Return what the YAML file at `path` means by `place`. Of a path on another machine, the end counts."""
    parts = [part for part in PureWindowsPath(base, place).parts if part != ".." and not part.endswith("\\")]
    names_split = any(map(split_named_within, PureWindowsPath(place).parts[-2:]))
    for start in range(len(parts)):
        for candidate in (folder.joinpath(*parts[start:]) for folder in (path.parent, root)):
            # A bare `images` may hold every split, so the end must still name the split if the whole did.
            if candidate.exists() and (split_in(candidate, root) or not names_split):
                return candidate
    return None if parts else path.parent


def _declared_splits(
    path: Path, described: Mapping[str, Any], images: Images, root: Path, notes: list[str]
) -> dict[Path, str]:
    """Return the split of each image that the YAML file names. One that is named for training stays there alone."""
    splits: dict[Path, str] = {}
    named = [(split_named_within(key), value) for key, value in described.items() if value]
    for split in ("train", "val", "test"):
        values = (value if isinstance(value, list) else [value] for own, value in named if own == split)
        for place in (str(place) for value in values for place in value):
            if (located := _located(place, str(described.get("path") or ""), path, root)) is None:
                notes.append(f"{path.name} gives {place} for {split}, which is not in {root}.")
                continue
            if located.is_file():
                own = list(listed_splits({located: split}, images, root))
            else:
                own = [image for same in images.values() for image in same if image.is_relative_to(located)]
            if shared := sum(splits.setdefault(image, split) != split for image in own):
                notes.append(f"{shared:,} images that {path.name} gives for {split} stay in an earlier split alone.")
    if not splits:
        raise ParingError(f"none of the images that {path} names is in {root}; correct its `train` and `val`")
    return splits


def _splits_by_name(path: Path, images: Images, root: Path) -> dict[Path, str]:
    """Return the split of every image, by the lists beside the classes' file or else by its folder."""
    texts = (text for text in files_in(root, ".txt") if text.parent == path.parent and text.stem.lower() not in images)
    lists = {text: split for text in texts if (split := split_named_within(text.stem))}
    listed = listed_splits(lists, images, root)
    every = (image for same in images.values() for image in same)
    return {image: listed.get(image) or split_in(image.parent, root) or "train" for image in every}


def _usual_places(image: Path) -> Iterator[Path]:
    """Yield where an image's labels belong: under `labels` in place of the last `images`, or else beside it."""
    parts = [part.lower() for part in image.with_suffix(".txt").parts]
    if "images" in parts:
        last = len(parts) - 1 - parts[::-1].index("images")
        yield Path(*parts[:last], "labels", *parts[last + 1 :])
    yield Path(*parts)


def _label_files(path: Path, images: Images, root: Path) -> dict[Path, Path]:
    """Return the file of each image that has one. Only if none is in its usual place are they matched by name."""
    texts = [text for text in files_in(root, ".txt") if text.stem.lower() in images and text != path]
    by_place = {Path(str(text).lower()): text for text in texts if not _is_result(text, root)}
    labels = {}
    for image in (image for same in images.values() for image in same):
        if (place := next((place for place in _usual_places(image) if place in by_place), None)) is not None:
            labels[image] = by_place[place]
    if labels:
        return labels
    for text in by_place.values():
        owner = nearest(images[text.stem.lower()], text, root)
        if owner is not None and labels.setdefault(owner, text) != text:
            raise ParingError(f"both {labels[owner]} and {text} may be the labels of {owner}; remove one")
    return labels


def _boxes_in(file: Path, names: Mapping[int, str], path: Path, *, has_keypoints: bool) -> Iterator[Box]:
    for line in filter(None, map(str.strip, read_lines(file))):
        separated_by_commas = " " not in line or ", " in line
        number, *values = map(float, line.replace(",", " " if separated_by_commas else ".").split())
        if number not in names or len(values) < 4 or max(values) > 2:
            raise ParingError(
                f"{file} has the line {line[:60]!r}; one needs a class of {path.name}, and shares from 0 to 1"
            )
        x, y, width, height = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        if len(values) > 5 and not has_keypoints:  # a polygon
            corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        yield Box(names[int(number)], corners)


def read_yolo(root: Path, images: Images, found: Annotations) -> None:
    if (path := _description_in(root)) is None:
        if any(text.stem.lower() in images and not _is_result(text, root) for text in files_in(root, ".txt")):
            raise ParingError(
                f"{root} has YOLO labels, but no data.yaml, nor any of {name_some(NAME_FILES)}, to name their classes"
            )
        return
    images = {stem: own for stem, same in images.items() if (own := [p for p in same if not _is_result(p, root)])}
    described = {} if path.name.lower() in NAME_FILES else read_mapping(path)
    if not (labels := _label_files(path, images, root)):
        return
    if any(split_named_within(key) and value for key, value in described.items()):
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
