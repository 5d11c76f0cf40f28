"""Reading boxes in the COCO, YOLO and VOC layouts, as Roboflow, CVAT and Label Studio write them."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from paring.data.images.decoding import image_size, orientation_of
from paring.data.images.folders import images_in, split_named_within
from paring.errors import ParingError, name_some
from paring.system.files import read_text
from paring.tasks.detection.annotated import (
    CROWD,
    DIFFICULT,
    PLAIN,
    Annotations,
    Box,
    files_in,
    listed_splits,
    nearest,
    split_in,
)
from paring.tasks.detection.yolo_layout import is_description, read_yolo

_MOST_BYTES = 2**30
_MASK_FOLDERS = {"segmentationclass", "segmentationobject", "segmentationclassaug"}  # of Pascal VOC
_UNREAD = {
    ".xml": ("CVAT's XML", rb"<box\s[^>]*\bxtl="),
    ".jsonl": ("a metadata.jsonl", rb'"bbox(es)?"'),
    ".csv": ("a CSV file", rb"(?i)\bx_?min\b|\bbbox"),
    ".json": ("JSON of another form than COCO's", rb'"(rectanglelabels|shape_type|coordinates|shape_attributes|bbox)"'),
}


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
        path for path in files_in(root, ".json") if not re.match("person_keypoints|captions|panoptic|stuff", path.name)
    ]
    for path in paths:
        text, named = read_text(path, _MOST_BYTES), re.match(r"_annotations\.coco|instances_", path.name)
        if named or ('"categories"' in text and '"annotations"' in text):
            try:
                yield path, json.loads(text)
            except ValueError as error:
                raise ParingError(f"{path} is not valid JSON: {error}") from error


def _read_coco(root: Path, images: dict[str, list[Path]], found: Annotations) -> None:
    absent = []
    for path, content in _coco_files(root):
        stems = (PureWindowsPath(unquote(entry["file_name"])).stem.lower() for entry in content["images"])
        as_given = (PureWindowsPath(entry["file_name"]).stem.lower() for entry in content["images"])
        if images.keys().isdisjoint([*stems, *as_given]):  # as where only one of COCO's splits was downloaded
            absent.append(path.name)
            continue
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
            if (image := nearest(options, path, root)) is None:
                raise ParingError(f"{path} names the image {entry['file_name']}, which is not in {root}")
            if image in found.boxes:
                raise ParingError(f"{image} is annotated twice, the second time in {path}; keep one")
            found.boxes[image], sizes[entry["id"]] = [], (image, entry.get("width"), entry.get("height"))
            found.splits[image] = split_in(path.with_suffix(""), root) or split_in(image.parent, root) or "train"
        for entry in content["annotations"]:
            (x, y, width, height), place = map(float, entry["bbox"]), sizes[entry["image_id"]]
            kind = CROWD if entry.get("iscrowd") else PLAIN
            fill = float(entry["area"]) / (width * height) if entry.get("area") and width * height > 0 else 1.0
            corners = _shares([x, y, x + width, y + height], *place)
            found.boxes[place[0]].append(Box(names[entry["category_id"]], corners, kind, fill))
    if absent:
        if not found.boxes:
            raise ParingError(f"none of the images that {name_some(absent)} names is in {root}")
        found.notes.append(f"None of the images that {name_some(absent)} names is there, so that file is left out.")


def _read_voc(root: Path, images: dict[str, list[Path]], found: Annotations) -> None:
    for path in files_in(root, ".xml"):
        content = ElementTree.fromstring(path.read_bytes().strip())
        if content.tag != "annotation":
            continue
        options = images.get(path.stem.lower()) or images.get(
            PureWindowsPath(content.findtext("filename", "")).stem.lower(), []
        )
        if (image := nearest(options, path, root)) is None:
            raise ParingError(f"{path} has no image of its name in {root}")
        size, found.boxes[image] = [float(content.findtext(f"size/{side}") or 0) for side in ("width", "height")], []
        for entry in content.findall("object"):
            corners = [
                float(entry.findtext(f"bndbox/{key}", "").replace(",", ".")) for key in ("xmin", "ymin", "xmax", "ymax")
            ]
            kind = DIFFICULT if entry.findtext("difficult", "").strip().lower() in ("1", "true") else PLAIN
            found.boxes[image].append(Box(entry.findtext("name", "").strip(), _shares(corners, image, *size), kind))
    sets = {path.stem.lower(): path for path in files_in(root, ".txt") if path.parent.name.lower() == "main"}
    lists = {path: split for name, path in sets.items() if "_" not in name and (split := split_named_within(name))}
    lists |= {sets["trainval"]: "train"} if "trainval" in sets and not {"train", "val"} & sets.keys() else {}
    listed = listed_splits(lists, images, root)
    found.splits = {
        image: listed.get(image) or split_in(image.parent, root) or "train"
        for image in found.boxes
        if image in listed or not listed
    }
    found.boxes |= {image: [] for image in listed if image not in found.boxes}
    found.splits |= listed


def has_boxes(root: Path) -> bool:
    """Return whether a folder has annotations where one of the layouts keeps them."""
    near = [
        path
        for pattern in ("*", "*/*")
        for path in root.glob(pattern)
        if path.suffix.lower() in (".json", ".xml", ".yaml", ".yml", ".names") and path.is_file()
    ]
    if any(path.name.lower() == "obj.names" or is_description(path) for path in near) or (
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


def _refuse_unread(root: Path) -> None:
    """Boxes in a form that is not read must not pass for no boxes, since the dense model would then score 100%."""
    for path in files_in(root, *_UNREAD):
        form, mark = _UNREAD[path.suffix.lower()]
        with path.open("rb") as stream:
            if re.search(mark, stream.read(2**20)):
                raise ParingError(
                    f"{path} holds boxes as {form}, which Paring does not read. Export them as COCO, YOLO or Pascal "
                    "VOC, or move that file away to compare with the dense model's boxes"
                )


def read_annotations(root: Path) -> Annotations:
    """Read the first layout that the folder has. A folder with none gives its images, with no entry in `boxes`."""
    images: dict[str, list[Path]] = {}
    for path in map(Path, images_in(str(root))):
        if not (path.parent / "run.json").exists() and path.parent.name.lower() not in _MASK_FOLDERS:
            images.setdefault(path.stem.lower(), []).append(path)
    for layout, read in {"COCO": _read_coco, "VOC": _read_voc, "YOLO": read_yolo}.items():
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
    _refuse_unread(root)
    return Annotations(
        splits={image: split_in(image.parent, root) or "train" for same in images.values() for image in same}
    )
