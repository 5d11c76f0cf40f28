"""Reading boxes in the COCO, YOLO and VOC layouts, as Roboflow, CVAT and Label Studio write them."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from paring.data.images.decoding import image_size, orientation_of
from paring.data.images.folders import images_in, split_named_within
from paring.errors import ParingError, name_some
from paring.files import read_lines, read_mapping, read_text

_MOST_BYTES = 2**30
_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "obj.names", "classes.txt", "_darknet.labels")
PLAIN, CROWD, DIFFICULT = 0, 1, 2


class Box(NamedTuple):
    name: str
    corners: tuple[float, ...]
    """Left, top, right and bottom, as shares of the upright image's width and height."""
    kind: int = PLAIN


@dataclass
class Annotations:
    boxes: dict[Path, list[Box]] = field(default_factory=dict)
    """For each image."""
    splits: dict[Path, str] = field(default_factory=dict)
    declared: list[str] = field(default_factory=list)
    """The classes in the order that the files give them."""
    notes: list[str] = field(default_factory=list)


def _walk(root: Path, *suffixes: str) -> Iterator[Path]:
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name != "__MACOSX" and not Path(folder, name, "run.json").exists()
        )
        yield from (Path(folder, name) for name in sorted(names) if name.lower().endswith(suffixes) and name[0] != ".")


def _split_in(path: Path, root: Path) -> str | None:
    return next(filter(None, map(split_named_within, reversed(path.relative_to(root).parts))), None)


def _nearest(candidates: list[Path], to: Path, root: Path) -> Path | None:
    """Return the candidate whose folders have most in common with those of the file `to`."""

    def likeness(path: Path) -> tuple[int, bool]:
        same_split = _split_in(path.parent, root) == _split_in(to.with_suffix(""), root)
        return len(set(path.parent.parts) & set(to.parent.parts)), same_split

    ranked = sorted(candidates, key=likeness, reverse=True)
    if len(ranked) > 1 and likeness(ranked[0]) == likeness(ranked[1]):
        raise ParingError(f"{to} may be for {ranked[0]} or for {ranked[1]}; give them different names")
    return next(iter(ranked), None)


def _shares(corners: list[float], image: Path, width: float, height: float) -> tuple[float, ...]:
    """Return pixels as shares. Where the stated size is that of the image before EXIF turns it, turn the box."""
    upright = image_size(str(image))
    height, width = (height, width) if height and width else upright
    left, top, right, bottom = (value / side for value, side in zip(corners, (width, height) * 2, strict=True))
    if (height > width) != (upright[0] > upright[1]) and (turn := orientation_of(str(image))) >= 5:
        left, top, right, bottom = top, left, bottom, right
        left, right = (1 - right, 1 - left) if turn in (6, 7) else (left, right)
        top, bottom = (1 - bottom, 1 - top) if turn in (7, 8) else (top, bottom)
    return left, top, right, bottom


def _coco_files(root: Path) -> Iterator[tuple[Path, Any]]:
    paths = [
        path for path in _walk(root, ".json") if not re.match("person_keypoints|captions|panoptic|stuff", path.name)
    ]
    for path in paths:
        text, named = read_text(path, _MOST_BYTES), re.match(r"_annotations\.coco|instances_", path.name)
        if named or ('"categories"' in text and '"annotations"' in text):
            try:
                yield path, json.loads(text)
            except ValueError as error:
                raise ParingError(f"{path} is not valid JSON: {error}") from error


def _read_coco(root: Path, images: dict[str, list[Path]], found: Annotations) -> None:
    for path, content in _coco_files(root):
        names = {
            category["id"]: str(category["name"]) for category in sorted(content["categories"], key=lambda c: c["id"])
        }
        used, parents = (
            {entry["category_id"] for entry in content["annotations"]},
            {c.get("supercategory") for c in content["categories"]},
        )
        found.declared += [
            name for number, name in names.items() if number in used or name not in parents
        ]  # Roboflow lists a parent
        sizes = {}
        for entry in content["images"]:
            given = PureWindowsPath(unquote(entry["file_name"]))
            options = images.get(given.stem.lower()) or images.get(PureWindowsPath(entry["file_name"]).stem.lower(), [])
            options = [p for p in options if p.parts[-len(given.parts) :] == given.parts] or options
            if (image := _nearest(options, path, root)) is None:
                raise ParingError(f"{path} names the image {entry['file_name']}, which is not in {root}")
            if image in found.boxes:
                raise ParingError(f"{image} is annotated twice, the second time in {path}; keep one")
            found.boxes[image], sizes[entry["id"]] = [], (image, entry.get("width"), entry.get("height"))
            found.splits[image] = _split_in(path.with_suffix(""), root) or _split_in(image.parent, root) or "train"
        for entry in content["annotations"]:
            (x, y, width, height), place = map(float, entry["bbox"]), sizes[entry["image_id"]]
            kind = CROWD if entry.get("iscrowd") else PLAIN
            found.boxes[place[0]].append(
                Box(names[entry["category_id"]], _shares([x, y, x + width, y + height], *place), kind)
            )


def _listed(lists: dict[Path, str], images: dict[str, list[Path]], root: Path) -> dict[Path, str]:
    """Return the split of each image that these files list, one on each line."""
    splits: dict[Path, str] = {}
    for path, split in lists.items():
        for line in filter(None, map(str.strip, read_lines(path))):
            given = PureWindowsPath(line)
            options = images.get(given.name.lower()) or images.get(given.stem.lower(), [])
            image = _nearest([p for p in options if p.parent.name == given.parent.name] or options, path, root)
            if image is not None and splits.setdefault(image, split) != split:
                raise ParingError(f"{line} is listed for both {splits[image]} and {split}")
    return splits


def _read_voc(root: Path, images: dict[str, list[Path]], found: Annotations) -> None:
    for path in _walk(root, ".xml"):
        content = ElementTree.fromstring(path.read_bytes().strip())
        if content.tag != "annotation":
            continue
        options = images.get(path.stem.lower()) or images.get(
            PureWindowsPath(content.findtext("filename", "")).stem.lower(), []
        )
        if (image := _nearest(options, path, root)) is None:
            raise ParingError(f"{path} has no image of its name in {root}")
        size, found.boxes[image] = [float(content.findtext(f"size/{side}") or 0) for side in ("width", "height")], []
        for entry in content.findall("object"):
            corners = [
                float(entry.findtext(f"bndbox/{key}", "").replace(",", ".")) for key in ("xmin", "ymin", "xmax", "ymax")
            ]
            kind = DIFFICULT if entry.findtext("difficult", "").strip().lower() in ("1", "true") else PLAIN
            found.boxes[image].append(Box(entry.findtext("name", "").strip(), _shares(corners, image, *size), kind))
    sets = {path.stem.lower(): path for path in _walk(root, ".txt") if path.parent.name.lower() == "main"}
    lists = {path: split for name, path in sets.items() if "_" not in name and (split := split_named_within(name))}
    lists |= {sets["trainval"]: "train"} if "trainval" in sets and not {"train", "val"} & sets.keys() else {}
    listed = _listed(lists, images, root)
    found.splits = {
        image: listed.get(image) or _split_in(image.parent, root) or "train"
        for image in found.boxes
        if image in listed or not listed
    }
    found.boxes |= {image: [] for image in listed if image not in found.boxes}
    found.splits |= listed


def _read_yolo(root: Path, images: dict[str, list[Path]], found: Annotations) -> None:
    if (
        path := min(
            (p for p in _walk(root, *_NAME_FILES) if p.name.lower() in _NAME_FILES),
            key=lambda p: (len(p.parts), _NAME_FILES.index(p.name.lower())),
            default=None,
        )
    ) is None:
        return
    described = read_mapping(path) if path.suffix.lower() in (".yaml", ".yml") else {}
    listed = described.get("names") if described else [line.strip() for line in read_lines(path) if line.strip()]
    names = {int(n): str(name) for n, name in (listed.items() if isinstance(listed, dict) else enumerate(listed or ()))}
    texts = [text for text in _walk(root, ".txt") if text.stem.lower() in images and text != path]
    labels = {_nearest(images[text.stem.lower()], text, root): text for text in texts}
    if not labels:
        return
    places = {  # whose paths may be of another machine, so only their ends count
        PureWindowsPath(str(place)).parts[-2:]: split
        for key, value in described.items()
        if (split := split_named_within(str(key))) and value
        for place in (value if isinstance(value, list) else [value])
    }
    lists = {
        p: s
        for p in _walk(root, ".txt")
        if p not in texts and p.parent == path.parent and (s := split_named_within(p.stem))
    }
    found.declared, in_lists = [names[number] for number in sorted(names)], _listed(lists, images, root)
    for image in (image for same in images.values() for image in same):
        named = next((split for end, split in reversed(places.items()) if image.parent.parts[-len(end) :] == end), None)
        found.boxes[image], found.splits[image] = (
            [],
            in_lists.get(image) or _split_in(image.parent, root) or named or "train",
        )
        for line in filter(str.strip, read_lines(labels[image]) if image in labels else ()):
            number, *values = map(
                float, line.replace(",", " " if " " not in line.strip() or ", " in line else ".").split()
            )
            if number not in names or len(values) < 4 or max(values) > 2:
                raise ParingError(
                    f"{labels[image]} has the line {line.strip()[:60]!r}; "
                    f"one needs a class of {path.name}, and shares from 0 to 1"
                )
            x, y, width, height = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            if len(values) > 5 and "kpt_shape" not in described:  # a polygon
                corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            found.boxes[image].append(Box(names[int(number)], corners))


def has_boxes(root: Path) -> bool:
    """Return whether a folder has annotations where one of the layouts keeps them."""
    near = [
        path
        for pattern in ("*", "*/*")
        for path in root.glob(pattern)
        if path.suffix.lower() in (".json", ".xml", ".yaml", ".names")
    ]
    if any(path.name.lower() in ("data.yaml", "obj.names") for path in near) or (
        (root / "classes.txt").is_file() and any(root.glob("labels/*.txt"))
    ):
        return True
    marks = {".json": b'"bbox"', ".xml": b"<bndbox>"}
    return any(
        marks[p.suffix] in p.read_bytes() for p in near[:20] if p.suffix in marks and p.stat().st_size < _MOST_BYTES
    )


def _cleaned(found: Annotations) -> None:
    """Drop the boxes of no area, and clip those that reach beyond their image. Both are counted and named."""
    empty, beyond = list[str](), list[str]()
    for image, boxes in found.boxes.items():
        kept = []
        for box in boxes:
            clipped = tuple(round(min(max(value, 0.0), 1.0), 6) for value in box.corners)
            if not (all(map(math.isfinite, box.corners)) and clipped[2] > clipped[0] and clipped[3] > clipped[1]):
                empty.append(image.name)
                continue
            if max(abs(a - b) for a, b in zip(box.corners, clipped, strict=True)) > 1e-4:
                beyond.append(image.name)
            kept.append(box._replace(corners=clipped))
        boxes[:] = sorted(kept, key=lambda box: (box.name, [round(value, 4) for value in box.corners]))
    for names, fate in (
        (empty, "have no area within their image, and were left out"),
        (beyond, "reach beyond their image, and were clipped"),
    ):
        if names:
            found.notes.append(f"{len(names):,} boxes {fate}: in {name_some(dict.fromkeys(names))}.")


def read_annotations(root: Path) -> Annotations:
    """Read the first layout that the folder has. A folder with none gives its images, with no entry in `boxes`."""
    images: dict[str, list[Path]] = {}
    for path in map(Path, images_in(str(root))):
        if not (path.parent / "run.json").exists():
            images.setdefault(path.stem.lower(), []).append(path)
    for layout, read in {"COCO": _read_coco, "VOC": _read_voc, "YOLO": _read_yolo}.items():
        try:
            read(root, images, found := Annotations())
        except ParingError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, ElementTree.ParseError) as error:
            raise ParingError(
                f"the {layout} annotations in {root} cannot be read: {type(error).__name__}: {error}"
            ) from error
        if found.boxes:
            if left := [image.name for same in images.values() for image in same if image not in found.splits]:
                found.notes.append(
                    f"{len(left):,} images have no annotation or split, and were left out: {name_some(left)}."
                )
            _cleaned(found)
            return found
    if any(path.stem.lower() in images for path in _walk(root, ".txt")):
        raise ParingError(f"{root} has YOLO labels, but none of {name_some(_NAME_FILES, 6)} to name their classes")
    return Annotations(
        splits={image: _split_in(image.parent, root) or "train" for same in images.values() for image in same}
    )
