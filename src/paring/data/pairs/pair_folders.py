"""Pairing each image in a folder with its mask or its target image, by their paths.

A folder's role is what its name says that it holds: "images" or "targets". Masks count as targets.
"""

import re
from pathlib import Path

from paring.data.images.folders import images_in, require_folder, split_named_within, split_of_folders
from paring.data.pairs.mask_layouts import Pairs, ade20k_code, list_cityscapes, list_voc
from paring.errors import ParingError, name_some

# These two find a whole word in a folder's name, as in `train_images`, which says that it holds images or targets.
_IMAGES = re.compile(r"(?:^|[^a-z])(?:jpegimages|images?|imgs?|inputs?|noisy)(?:$|[^a-z])")
_TARGETS = re.compile(
    r"(?:^|[^a-z])(?:segmentationclass|masks?|labels?|annotations?|ann|trimaps|gt|targets?|clean)(?:$|[^a-z])"
)
# The usual names of a folder of images and of the folder of their masks.
_MASK_FOLDERS = (
    {"images", "masks"},
    {"img_dir", "ann_dir"},
    {"jpegimages", "segmentationclass"},
    {"leftimg8bit", "gtfine"},
)
# Matches the ending by which a target's name may differ from its image's, as in `cat_mask`.
_TARGET_ENDING = re.compile(r"[-_. ](mask|label|labels|seg|segmentation|gt|target)$")
BySample = dict[tuple[str, ...], str]
"""Paths, by a key that an image shares with its target.

The key's first item is the split. Then come the folders whose names say neither a split nor a role, and last the file's
name. So `train/images/day/1.jpg` and `train/masks/day/1_mask.png` both have the key ("train", "day", "1").
"""


def _role(folder: str) -> str | None:
    """Return "targets" or "images" if a folder's name says that it holds those, or else None."""
    if _TARGETS.search(folder.lower()):
        return "targets"
    return "images" if _IMAGES.search(folder.lower()) else None


def has_masks(root: Path) -> bool:
    """Return whether a folder is laid out as images beside masks, and not by class."""
    # The folders may lie directly in `root`, within a split's folder, or as deep as in VOCdevkit/VOC2012/.
    names = {path.name.lower() for pattern in ("*/", "*/*/", "VOC*/VOC*/*/") for path in root.glob(pattern)}
    return any(pair <= names for pair in _MASK_FOLDERS)


def _by_sample(root: Path, left_out: list[str]) -> tuple[BySample, BySample]:
    """Return the images and the targets below a folder. Add the files that are neither to `left_out`."""
    by_role: dict[str, BySample] = {"images": {}, "targets": {}}
    for path in images_in(str(root)):
        *folders, name = Path(path).relative_to(root).parts
        roles = [role for folder in folders if (role := _role(folder))]
        if not roles:
            left_out.append(path)
            continue
        files = by_role[roles[-1]]  # the innermost folder with a role decides
        other_folders = [
            folder.casefold() for folder in folders if not _role(folder) and not split_named_within(folder)
        ]
        key = (split_of_folders(folders), *other_folders, _TARGET_ENDING.sub("", Path(name).stem.casefold()))
        if files.setdefault(key, path) != path:  # another file has this key already
            raise ParingError(f"{files[key]} and {path} stand for the same sample; keep one")
    return by_role["images"], by_role["targets"]


def list_pairs(root: Path, *, any_split: bool = False) -> Pairs:
    """Pair each image with its mask or target, which has the same name apart from an ending like _mask.

    The folders of the splits may lie above or below those of the images and the targets. There must be a training
    split, unless `any_split` is true.
    """
    require_folder(root)
    if known_layout := list_voc(root) or list_cityscapes(root):
        return known_layout
    pairs = Pairs()
    left_out: list[str] = []
    images, targets = _by_sample(root, left_out)
    if not images or not targets:
        raise ParingError(f"{root} needs a folder `images` beside `masks` or `targets`, as in train/images/1.jpg")
    # The first item of a key is its split.
    if not any(key[0] == "test" for key in targets) and any(key[0] == "test" for key in images):
        images = {key: path for key, path in images.items() if key[0] != "test"}
        pairs.notes.append("The test images have no masks or targets, and were left out.")
    # Every image needs a target, and every target an image.
    for files, partners, partner_noun in ((images, targets, "mask or target"), (targets, images, "image")):
        if alone := [path for key, path in files.items() if key not in partners]:
            raise ParingError(f"{len(alone):,} files have no {partner_noun} of the same name: {name_some(alone, 3)}")
    for key in sorted(images):
        pairs.add(key[0], images[key], targets[key])
    pairs.known = ade20k_code(root, pairs)  # what the masks' values mean, if this is the data set ADE20K
    if "train" not in pairs.splits and not any_split:
        raise ParingError(f"{root} has {name_some(pairs.splits)} but no train split")
    if left_out:
        pairs.notes.append(f"Images outside the folders of images and targets were left out: {name_some(left_out, 3)}.")
    return pairs
