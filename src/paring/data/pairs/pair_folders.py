"""Finding each image's mask, or its target image."""

import re
from pathlib import Path

from paring.data.images.folders import images_in, require_folder, split_named_within, split_of_folders
from paring.data.pairs.mask_layouts import Pairs, ade20k_code, list_cityscapes, list_voc
from paring.errors import ParingError, name_some

_IMAGES = re.compile(r"(?:^|[^a-z])(?:jpegimages|images?|imgs?|inputs?|noisy)(?:$|[^a-z])")
_TARGETS = re.compile(
    r"(?:^|[^a-z])(?:segmentationclass|masks?|labels?|annotations?|ann|trimaps|gt|targets?|clean)(?:$|[^a-z])"
)
_MASK_FOLDERS = (
    {"images", "masks"},
    {"img_dir", "ann_dir"},
    {"jpegimages", "segmentationclass"},
    {"leftimg8bit", "gtfine"},
)
_ENDING = re.compile(r"[-_. ](mask|label|labels|seg|segmentation|gt|target)$")
BySample = dict[tuple[str, ...], str]
"""Paths, by what an image shares with its target: the split, the other folders above it, and its name."""


def _role(folder: str) -> str | None:
    """Return whether a folder's name says that it holds `targets` or `images`, or None if it says neither."""
    if _TARGETS.search(folder.lower()):
        return "targets"
    return "images" if _IMAGES.search(folder.lower()) else None


def has_masks(root: Path) -> bool:
    """Return whether a folder is laid out as images beside masks, and not by class."""
    names = {path.name.lower() for pattern in ("*/", "*/*/", "VOC*/VOC*/*/") for path in root.glob(pattern)}
    return any(pair <= names for pair in _MASK_FOLDERS)


def _by_sample(root: Path, others: list[str]) -> tuple[BySample, BySample]:
    """Return the images and the targets below a folder. Add the files that are neither to `others`."""
    found: dict[str, BySample] = {"images": {}, "targets": {}}
    for path in images_in(str(root)):
        *folders, name = Path(path).relative_to(root).parts
        role = next(filter(None, map(_role, reversed(folders))), None)
        if role is None:
            others.append(path)
            continue
        rest = [folder.casefold() for folder in folders if not _role(folder) and not split_named_within(folder)]
        key = (split_of_folders(folders), *rest, _ENDING.sub("", Path(name).stem.casefold()))
        if found[role].setdefault(key, path) != path:
            raise ParingError(f"{found[role][key]} and {path} stand for the same sample; keep one")
    return found["images"], found["targets"]


def list_pairs(root: Path, *, any_split: bool = False) -> Pairs:
    """Pair each image with its mask or target, which has the same name up to an ending like _mask.

    Splits lie above or below the folders of images and targets. Unless `any_split`, there must be one for training.
    """
    require_folder(root)
    if named := list_voc(root) or list_cityscapes(root):
        return named
    pairs = Pairs()
    others: list[str] = []
    images, targets = _by_sample(root, others)
    if not images or not targets:
        raise ParingError(f"{root} needs a folder `images` beside `masks` or `targets`, as in train/images/1.jpg")
    if not any(key[0] == "test" for key in targets) and any(key[0] == "test" for key in images):
        images = {key: path for key, path in images.items() if key[0] != "test"}
        pairs.notes.append("The test images have no masks or targets, and were left out.")
    for ours, theirs, lack in ((images, targets, "mask or target"), (targets, images, "image")):
        if alone := [path for key, path in ours.items() if key not in theirs]:
            raise ParingError(f"{len(alone):,} files have no {lack} of the same name: {name_some(alone, 3)}")
    for key in sorted(images):
        pairs.add(key[0], images[key], targets[key])
    pairs.known = ade20k_code(root, pairs)
    if "train" not in pairs.splits and not any_split:
        raise ParingError(f"{root} has {name_some(pairs.splits)} but no train split")
    if others:
        pairs.notes.append(f"Images outside the folders of images and targets were left out: {name_some(others, 3)}.")
    return pairs
