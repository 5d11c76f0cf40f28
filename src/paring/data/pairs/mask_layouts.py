"""The segmentation data sets whose files have a layout and a code of their own: Pascal VOC, Cityscapes and ADE20K."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from paring.data.images.folders import images_in, split_named_within
from paring.data.pairs.masks import MaskCode
from paring.errors import ParingError, name_some
from paring.system.files import read_text

_CITYSCAPES = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
               20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
               27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}  # fmt: skip
_ADE_CLASSES = 150


@dataclass
class Pairs:
    images: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    splits: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    known: tuple[MaskCode, list[str]] | None = None
    """The masks' code and the classes' names, where the layout tells them."""

    def add(self, split: str, image: str, target: str) -> None:
        self.splits.setdefault(split, []).append(len(self.images))
        self.images.append(image)
        self.targets.append(target)


def _inside(folder: Path, path: str) -> Path | None:
    """Return the folder at this path below `folder`, in any letter case."""
    for name in path.casefold().split("/"):
        if (found := next((p for p in sorted(folder.glob("*/")) if p.name.casefold() == name), None)) is None:
            return None
        folder = found
    return folder


def _by_stem(folder: Path) -> dict[str, str]:
    return {Path(path).stem: path for path in images_in(str(folder))}


def _voc(root: Path) -> Pairs | None:
    """Only some of its images have a mask, and lists name the splits."""
    homes = [
        p
        for p in (root, *sorted(root.glob("VOC*/")), *sorted(root.glob("VOC*/VOC*/")))
        if _inside(p, "SegmentationClass")
    ]
    if len(homes) > 1:
        raise ParingError(f"{root} holds several VOC sets; point data.root at one of {name_some(homes)}")
    pictures = _inside(homes[0], "JPEGImages") if homes else None
    if pictures is None or any(pictures.glob("*/")):
        return None
    masks_folder, lists = _inside(homes[0], "SegmentationClass"), _inside(homes[0], "ImageSets/Segmentation")
    assert masks_folder is not None
    images, masks, pairs = _by_stem(pictures), _by_stem(masks_folder), Pairs()
    files = {} if lists is None else {path.stem.casefold(): path for path in lists.glob("*.txt")}
    named = {split_named_within(stem): path for stem, path in files.items() if stem in ("train", "val", "test")}
    listed = {split: read_text(path).split() for split, path in named.items() if split}
    if "test" in listed and masks.keys().isdisjoint(listed["test"]):
        del listed["test"]
        pairs.notes.append("The test images have no masks, and were left out.")
    if "train" not in listed:
        listed["train"] = sorted(masks.keys() - {name for names in listed.values() for name in names})
    for split, names in listed.items():
        if lacking := [name for name in names if name not in images or name not in masks]:
            raise ParingError(f"{name_some(lacking, 3)} of the {split} split lack an image or a mask in {homes[0]}")
        for name in names:
            pairs.add(split, images[name], masks[name])
    return pairs


def _cityscapes(root: Path) -> Pairs | None:
    """Of its 34 ids, the 19 of its benchmark are scored. Its test masks are blank."""
    pictures, annotations = _inside(root, "leftImg8bit"), _inside(root, "gtFine")
    if pictures is None or annotations is None:
        return None
    masks, pairs = _by_stem(annotations), Pairs()
    raw = any(stem.endswith("_labelIds") for stem in masks)
    ids = list(_CITYSCAPES) if raw else list(range(len(_CITYSCAPES)))
    labels = dict.fromkeys([*range(34), 255], -1) | {value: label for label, value in enumerate(ids)}
    pairs.known = MaskCode(labels), list(_CITYSCAPES.values())
    for stem, image in _by_stem(pictures).items():
        split = next(filter(None, map(split_named_within, Path(image).relative_to(pictures).parts[:-1])), "train")
        name = f"{stem.removesuffix('_leftImg8bit')}_gtFine_{'labelIds' if raw else 'labelTrainIds'}"
        if split != "test" and name not in masks:
            raise ParingError(f"{image} has no mask {name}.png in {annotations}")
        if split != "test":
            pairs.add(split, image, masks[name])
    return pairs


def named_layout(root: Path) -> Pairs | None:
    return _voc(root) or _cityscapes(root)


def ade20k_code(root: Path, pairs: Pairs) -> tuple[MaskCode, list[str]] | None:
    """Its 0 is unlabelled, and its 150 classes count from 1."""
    if not (root / "objectInfo150.txt").exists() and not all(
        re.match(r"ADE_(train|val)_", Path(p).name) for p in pairs.targets
    ):
        return None
    return MaskCode({value: value - 1 for value in range(_ADE_CLASSES + 1)}), [str(n + 1) for n in range(_ADE_CLASSES)]
