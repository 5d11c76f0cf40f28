"""Finding each image's mask, or its target image."""

import re
from pathlib import Path

from paring.data.images.folders import images_in, split_named_within
from paring.data.pairs.mask_layouts import Pairs, ade20k_code, named_layout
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


def _role(folder: str) -> str | None:
    return "targets" if _TARGETS.search(folder.lower()) else "images" if _IMAGES.search(folder.lower()) else None


def has_masks(root: Path) -> bool:
    """Whether it is laid out as images beside masks, and not by class."""
    names = {path.name.lower() for pattern in ("*/", "*/*/", "VOC*/VOC*/*/") for path in root.glob(pattern)}
    return any(pair <= names for pair in _MASK_FOLDERS)


def list_pairs(root: Path, *, any_split: bool = False) -> Pairs:
    """Splits lie above or below the folders of images and targets. A pair has one name, up to an ending like _mask."""
    if not root.is_dir():
        raise ParingError(f"data.root={root} is not a folder")
    if (named := named_layout(root)) is not None:
        return named
    pairs, others = Pairs(), []
    found: dict[str, dict[tuple[str, ...], str]] = {"images": {}, "targets": {}}
    for path in images_in(str(root)):
        *folders, name = Path(path).relative_to(root).parts
        if (role := next(filter(None, map(_role, reversed(folders))), None)) is None:
            others.append(path)
            continue
        split = next(filter(None, map(split_named_within, folders)), "train")
        rest = [folder.casefold() for folder in folders if not _role(folder) and not split_named_within(folder)]
        key = (split, *rest, _ENDING.sub("", Path(name).stem.casefold()))
        if found[role].setdefault(key, path) != path:
            raise ParingError(f"{found[role][key]} and {path} stand for the same sample; keep one")
    images, targets = found.values()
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
