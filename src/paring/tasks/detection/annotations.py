"""Reading boxes in the COCO, YOLO and VOC layouts, as Roboflow, CVAT and Label Studio write them.

Each reader's `read` fills in `boxes` and `splits`, both by the image's path, and `declared`, the names of the classes.
Its `images` has the folder's images by their stem in lower case. Of several images with one stem, `nearest` picks the
one whose path is most like that of the annotation file. `split_in` gives the split that a path names, such as "val".
"""

import json
import math
import re
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from paring.data.images.decoding import image_size, orientation_of
from paring.data.images.folders import images_in, split_named_within
from paring.errors import ParingError, name_some
from paring.system.files import read_text
from paring.tasks.detection.annotated import CROWD, DIFFICULT, PLAIN, Annotations, Box, Images, Splits
from paring.tasks.detection.yolo_layout import YoloAnnotations, is_description

_MOST_BYTES = 2**30  # the largest annotation file that is read
_MOST_FILES_SEARCHED = 20  # the most files in which `has_boxes` looks for a box
_BYTES_SEARCHED = 2**20  # how much of a file's start is searched for boxes in a form that Paring does not read
_NOTED_OVERHANG = 1e-4  # a box gets a note if it reaches beyond its image by more than this share of a side
_SIGNS_OF_BOXES = {".json": b'"bbox"', ".xml": b"<bndbox>"}
"""For each ending, the bytes that occur in a COCO or Pascal VOC file if it has a box."""
_MASK_FOLDERS = {"segmentationclass", "segmentationobject", "segmentationclassaug"}  # of Pascal VOC's pixel labels
_UNSUPPORTED_FORMS = {
    ".xml": ("CVAT's XML", rb"<box\s[^>]*\bxtl="),
    ".jsonl": ("a metadata.jsonl", rb'"bbox(es)?"'),
    ".csv": ("a CSV file", rb"(?i)\bx_?min\b|\bbbox"),
    ".json": ("JSON of another form than COCO's", rb'"(rectanglelabels|shape_type|coordinates|shape_attributes|bbox)"'),
}
"""For each ending, a form of boxes that Paring does not read, and the pattern that reveals that form."""


def _corners_as_shares(corners: list[float], image: Path, width: float, height: float) -> tuple[float, ...]:
    """Convert a box's corners from pixels to shares of the upright image's sides.

    `width` and `height` are the size that the annotation states, if any. If that is the size of the image before its
    EXIF tag turns it upright, the box is turned too.
    """
    upright_height, upright_width = image_size(str(image))
    if not (height and width):
        height = upright_height
        width = upright_width
    # The corners are divided by (width, height, width, height).
    left, top, right, bottom = (value / side for value, side in zip(corners, (width, height) * 2, strict=True))
    if (height > width) != (upright_height > upright_width):  # one is portrait, and the other is not
        orientation = orientation_of(str(image))
        if orientation >= 5:  # the EXIF orientations 5 to 8 swap width and height
            left, top, right, bottom = top, left, bottom, right
        if orientation in (6, 7):  # these then mirror left and right
            left, right = 1 - right, 1 - left
        if orientation in (7, 8):  # these then mirror top and bottom
            top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


class CocoAnnotations(Annotations):
    """Reads the JSON files of COCO's layout."""

    def read(self) -> None:
        """Add every JSON file that has COCO's form and names an image of the folder."""
        absent = []  # the files of which no image is in the folder
        for path in self.files(".json"):
            if re.match("person_keypoints|captions|panoptic|stuff", path.name):  # COCO's files for other tasks
                continue
            text = read_text(path, _MOST_BYTES)
            # A file with one of the usual names is parsed whatever it holds, so damage to it is reported.
            has_usual_name = re.match(r"_annotations\.coco|instances_", path.name)
            if not (has_usual_name or ('"categories"' in text and '"annotations"' in text)):
                continue
            try:
                content = json.loads(text)
            except ValueError as error:
                raise ParingError(f"{path} is not valid JSON: {error}") from error
            if any(self._candidates(entry["file_name"]) for entry in content["images"]):
                self._add_file(path, content)
            else:  # for example, the images of only one of COCO's splits were downloaded
                absent.append(path.name)
        if absent:
            if not self.boxes:
                raise ParingError(f"none of the images that {name_some(absent)} names is in {self.root}")
            self.notes.append(f"None of the images that {name_some(absent)} names is there, so that file is left out.")

    def _candidates(self, name: str) -> list[Path]:
        """Return the images that a `file_name` may mean. The name may be percent-encoded, as in a URL.

        If some of those images also lie in the folders that the name gives, only they are returned.
        """
        candidates = self.images_named(unquote(name)) or self.images_named(name)
        parts = PureWindowsPath(unquote(name)).parts
        return [image for image in candidates if image.parts[-len(parts) :] == parts] or candidates

    def _add_file(self, path: Path, content: Any) -> None:
        """Add the classes, the images and the boxes of one file."""
        names = {category["id"]: str(category["name"]) for category in content["categories"]}
        used = {entry["category_id"] for entry in content["annotations"]}
        # Roboflow also lists the classes' supercategory as a class. It is left out unless a box has it.
        parents = {category.get("supercategory") for category in content["categories"]}
        self.declared += [name for number, name in sorted(names.items()) if number in used or name not in parents]
        sized_images = {}  # each image with its stated width and height, by its id
        for entry in content["images"]:
            image = self.nearest(self._candidates(entry["file_name"]), path)
            if image is None:
                raise ParingError(f"{path} names the image {entry['file_name']}, which is not in {self.root}")
            if image in self.boxes:
                raise ParingError(f"{image} is annotated twice, the second time in {path}; keep one")
            self.boxes[image] = []
            self.splits[image] = self.split_in(path.with_suffix("")) or self.split_in(image.parent) or "train"
            sized_images[entry["id"]] = image, entry.get("width"), entry.get("height")
        for entry in content["annotations"]:
            x, y, width, height = map(float, entry["bbox"])
            image, *size = sized_images[entry["image_id"]]
            kind = CROWD if entry.get("iscrowd") else PLAIN
            # `fill` is the share of the box that the object covers, by which COCO tells small objects from large.
            fill = float(entry["area"]) / (width * height) if entry.get("area") and width * height > 0 else 1.0
            corners = _corners_as_shares([x, y, x + width, y + height], image, *size)
            self.boxes[image].append(Box(names[entry["category_id"]], corners, kind, fill))


class VocAnnotations(Annotations):
    """Reads Pascal VOC's layout, which has an XML file for each image."""

    def read(self) -> None:
        """Read each image's boxes. The splits come from VOC's lists if there are any, or else from folders' names."""
        for path in self.files(".xml"):
            content = ElementTree.fromstring(path.read_bytes().strip())
            if content.tag != "annotation":
                continue
            candidates = self.images.get(path.stem.lower()) or self.images_named(content.findtext("filename", ""))
            image = self.nearest(candidates, path)
            if image is None:
                raise ParingError(f"{path} has no image of its name in {self.root}")
            size = [float(content.findtext(f"size/{side}") or 0) for side in ("width", "height")]
            self.boxes[image] = []
            for entry in content.findall("object"):
                corners = [  # a number may have a decimal comma
                    float(entry.findtext(f"bndbox/{key}", "").replace(",", "."))
                    for key in ("xmin", "ymin", "xmax", "ymax")
                ]
                kind = DIFFICULT if entry.findtext("difficult", "").strip().lower() in ("1", "true") else PLAIN
                self.boxes[image].append(
                    Box(entry.findtext("name", "").strip(), _corners_as_shares(corners, image, *size), kind)
                )
        self.splits = self.listed_splits(self._lists()) or self.splits_by_folder(self.boxes)
        for image in self.splits:  # an image that is listed but has no XML file has no boxes
            self.boxes.setdefault(image, [])

    def _lists(self) -> Splits:
        """Return each file in `ImageSets/Main` that lists the images of a split, with that split."""
        files = {path.stem.lower(): path for path in self.files(".txt") if path.parent.name.lower() == "main"}
        lists = {}
        for name, path in files.items():
            split = split_named_within(name)
            if split and "_" not in name:  # a name such as cat_train is that of one class's list
                lists[path] = split
        # The list `trainval` joins those two splits. It is used for training if neither has a list of its own.
        if "trainval" in files and not {"train", "val"} & files.keys():
            lists[files["trainval"]] = "train"
        return lists


class NoAnnotations(Annotations):
    """Reads a folder of images without labels."""

    def read(self) -> None:
        # Without labels, the dense model's own boxes serve as the truth, so it scores 100%. That would mislead a user
        # whose folder has boxes in a form that Paring does not read, so such a folder is refused.
        for path in self.files(*_UNSUPPORTED_FORMS):
            form, mark = _UNSUPPORTED_FORMS[path.suffix.lower()]
            with path.open("rb") as stream:
                if re.search(mark, stream.read(_BYTES_SEARCHED)):
                    raise ParingError(
                        f"{path} holds boxes as {form}, which Paring does not read. Export them as COCO, YOLO or "
                        "Pascal VOC, or move that file away to compare with the dense model's boxes"
                    )
        self.splits = self.splits_by_folder(self.all_images())


def has_boxes(root: Path) -> bool:
    """Return whether a folder has annotations where one of the layouts keeps them."""
    shallow_files = [
        path
        for path in chain(root.glob("*"), root.glob("*/*"))
        if path.suffix.lower() in (".json", ".xml", ".yaml", ".yml", ".names") and path.is_file()
    ]
    # YOLO's layouts name their classes in `obj.names`, in a YAML file or in `classes.txt`.
    if any(path.name.lower() == "obj.names" or is_description(path) for path in shallow_files):
        return True
    if (root / "classes.txt").is_file() and any(root.glob("labels/*.txt")):
        return True
    # COCO's and Pascal VOC's files are recognised by their content.
    return any(
        _SIGNS_OF_BOXES[path.suffix.lower()] in path.read_bytes()
        for path in shallow_files[:_MOST_FILES_SEARCHED]
        if path.suffix.lower() in _SIGNS_OF_BOXES and path.stat().st_size < _MOST_BYTES
    )


def _clip_boxes(annotations: Annotations) -> None:
    """Clip the boxes in `annotations` to their images, drop those with no area, and sort each image's boxes.

    A note counts the boxes that were clipped or dropped, and names their images.

    The data's fingerprint covers the boxes in order. Rounding and sorting them lets the same boxes have the same
    fingerprint in any layout, although the files' order and the corners' last digits may differ.
    """
    empty = []
    beyond = []
    for image, boxes in annotations.boxes.items():
        kept = []
        for box in boxes:
            # Six decimals keep a corner to within a millionth of the image's side.
            clipped = tuple(round(min(max(value, 0.0), 1.0), 6) for value in box.corners)
            left, top, right, bottom = clipped
            if not all(map(math.isfinite, box.corners)) or right <= left or bottom <= top:
                empty.append(image)
                continue
            if any(abs(given - inside) > _NOTED_OVERHANG for given, inside in zip(box.corners, clipped, strict=True)):
                beyond.append(image)
            kept.append(box._replace(corners=clipped))
        # The sort compares only four decimals, so a difference in the last digits seldom changes the order.
        boxes[:] = sorted(kept, key=lambda box: (box.name, [round(value, 4) for value in box.corners]))
    # A note is the count, then these words, and then some of the images' names.
    annotations.note(empty, "boxes have no area within their image, and were left out: in")
    annotations.note(beyond, "boxes reach beyond their image, and were clipped: in")


def read_annotations(root: Path) -> Annotations:
    """Read the folder's boxes in the first layout that has any: COCO, VOC or YOLO.

    For a folder with no annotations, the result has each image in `splits`, and `boxes` is empty.
    """
    images: Images = {}  # the images by their file's stem
    for path in map(Path, images_in(str(root))):
        # Skip the pictures in a run's folder, which has a run.json, and Pascal VOC's segmentation masks.
        if not (path.parent / "run.json").exists() and path.parent.name.lower() not in _MASK_FOLDERS:
            images.setdefault(path.stem.lower(), []).append(path)
    for name, layout in {
        "COCO": CocoAnnotations,
        "VOC": VocAnnotations,
        "YOLO": YoloAnnotations,
        "other": NoAnnotations,
    }.items():
        annotations = layout(root, images)
        try:
            annotations.read()
        except ParingError:  # it is a ValueError, which the next clause would reword
            raise
        except (KeyError, TypeError, ValueError, AttributeError, ElementTree.ParseError) as error:
            raise ParingError(
                f"the {name} annotations in {root} cannot be read: {type(error).__name__}: {error}"
            ) from error
        if annotations.boxes:
            left_out = [image for image in annotations.all_images() if image not in annotations.splits]
            annotations.note(left_out, "images have no annotation or split, and were left out:")
            _clip_boxes(annotations)
            break
    return annotations
