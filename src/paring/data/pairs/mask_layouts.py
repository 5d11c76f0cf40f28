"""The segmentation data sets whose files have a layout and a code of their own: Pascal VOC, Cityscapes and ADE20K.

A layout is the arrangement of folders and files. A code says which class each pixel value of a mask stands for, where
the class -1 means that the pixel is not scored.
"""

from dataclasses import dataclass, field
from pathlib import Path

from paring.data.images.folders import images_in, split_of_folders
from paring.data.pairs.masks import Coding, MaskCode
from paring.data.splits import SPLITS, SplitIndices
from paring.errors import ParingError, name_some
from paring.system.files import read_text

_CITYSCAPES = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
               20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
               27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}  # fmt: skip
_CITYSCAPES_IDS = 34  # the number of raw ids in its masks; `_CITYSCAPES` names those that are scored
_ADE_VALUES = range(151)  # 0 for unlabelled pixels, and then 150 classes


@dataclass
class Pairs:
    """The paths of images and of their masks or target images. `splits` has the indices of each split's pairs."""

    images: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    splits: SplitIndices = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # warnings for the user
    known: Coding | None = None
    """The masks' code and the classes' names, if the layout is that of a data set whose code is known."""

    def add(self, split: str, image: str, target: str) -> None:
        self.splits.setdefault(split, []).append(len(self.images))
        self.images.append(image)
        self.targets.append(target)


def _subfolder(folder: Path, path: str) -> Path | None:
    """Return the folder at this relative path below `folder`, ignoring letter case, or None if there is none."""
    for name in path.casefold().split("/"):
        matches = [inner for inner in folder.glob("*/") if inner.name.casefold() == name]
        if not matches:
            return None
        folder = min(matches)  # of names that differ only in case, always take the same one
    return folder


def _by_stem(folder: Path) -> dict[str, str]:
    """Return the images anywhere in a folder, by their names without the suffix."""
    return {Path(path).stem: path for path in images_in(str(folder))}


def list_voc(root: Path) -> Pairs | None:
    """List a folder in Pascal VOC's layout, or return None for any other layout.

    Only some of its images have a mask, and text files list the images of each split.
    """
    # The set may be `root` itself, or lie below it as VOC2012/ or VOCdevkit/VOC2012/ does.
    candidates = (root, *sorted(root.glob("VOC*/")), *sorted(root.glob("VOC*/VOC*/")))
    set_folders = [folder for folder in candidates if _subfolder(folder, "SegmentationClass")]
    if len(set_folders) > 1:
        raise ParingError(f"{root} holds several VOC sets; point data.root at one of {name_some(set_folders)}")
    if not set_folders:
        return None
    (set_folder,) = set_folders
    image_folder = _subfolder(set_folder, "JPEGImages")
    mask_folder = _subfolder(set_folder, "SegmentationClass")
    if not image_folder or not mask_folder or any(image_folder.glob("*/")):  # VOC's has no subfolders
        return None
    images = _by_stem(image_folder)
    masks = _by_stem(mask_folder)
    lists_folder = _subfolder(set_folder, "ImageSets/Segmentation")
    list_files = {path.stem.casefold(): path for path in lists_folder.glob("*.txt")} if lists_folder else {}
    names_by_split = {split: read_text(path).split() for split, path in list_files.items() if split in SPLITS}
    pairs = Pairs()
    if "test" in names_by_split and masks.keys().isdisjoint(names_by_split["test"]):
        del names_by_split["test"]
        pairs.notes.append("The test images have no masks, and were left out.")
    if "train" not in names_by_split:  # train on every image that has a mask and is in no other split
        names_by_split["train"] = sorted(set(masks).difference(*names_by_split.values()))
    for split, names in names_by_split.items():
        if lacking := [name for name in names if name not in images or name not in masks]:
            raise ParingError(f"{name_some(lacking, 3)} of the {split} split lack an image or a mask in {set_folder}")
        for name in names:
            pairs.add(split, images[name], masks[name])
    return pairs


def list_cityscapes(root: Path) -> Pairs | None:
    """List a folder in Cityscapes' layout, or return None for any other layout.

    Its masks have 34 ids, of which only the 19 classes of its benchmark are scored.
    """
    image_folder = _subfolder(root, "leftImg8bit")
    mask_folder = _subfolder(root, "gtFine")
    if not image_folder or not mask_folder:
        return None
    masks = _by_stem(mask_folder)
    has_raw_ids = any(stem.endswith("_labelIds") for stem in masks)
    # A labelIds mask has the raw ids, and a labelTrainIds mask numbers the scored classes from 0.
    scored = _CITYSCAPES if has_raw_ids else range(len(_CITYSCAPES))
    # Every value is ignored, including 255 for "void", except for the ids of the scored classes.
    labels = dict.fromkeys([*range(_CITYSCAPES_IDS), 255], -1) | {value: label for label, value in enumerate(scored)}
    pairs = Pairs(known=(MaskCode(labels), list(_CITYSCAPES.values())))
    for stem, image in _by_stem(image_folder).items():
        # The split is the one that a folder above the image names, as in leftImg8bit/val/CITY/.
        split = split_of_folders(Path(image).relative_to(image_folder).parts[:-1])
        if split == "test":  # the masks of the test split are blank
            continue
        mask_stem = f"{stem.removesuffix('_leftImg8bit')}_gtFine_{'labelIds' if has_raw_ids else 'labelTrainIds'}"
        if mask_stem not in masks:
            raise ParingError(f"{image} has no mask {mask_stem}.png in {mask_folder}")
        pairs.add(split, image, masks[mask_stem])
    return pairs


def ade20k_code(root: Path, pairs: Pairs) -> Coding | None:
    """Return ADE20K's code and classes if the pairs are from that data set, or else None.

    In its masks, 0 marks unlabelled pixels, and the classes count from 1. Each class is named by that number.
    """
    has_its_names = all(Path(path).name.startswith(("ADE_train_", "ADE_val_")) for path in pairs.targets)
    if not has_its_names and not (root / "objectInfo150.txt").exists():
        return None
    return MaskCode({value: value - 1 for value in _ADE_VALUES}), list(map(str, _ADE_VALUES[1:]))
