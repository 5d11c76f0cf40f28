"""Images with their boxes. A box's corners are stored as shares of the width and height of the model's input."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.config.schema import DataConfig
from paring.data.batches import ImageData
from paring.data.feeding import reading_threads
from paring.data.images.collection import Collection, gather, mapped
from paring.data.images.decoding import image_size
from paring.data.images.folder_images import require_readable
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.data.splits import shares_in
from paring.errors import ParingError
from paring.graph.inputs import Batch
from paring.graph.trees import Targets
from paring.system.progress import Progress, counted
from paring.system.seeding import generator_for
from paring.tasks.detection.annotated import Annotations, Box

Truth = dict[str, Tensor]
"""One image's `boxes` as shares, their `labels`, `kinds` and `fills`, and its original `size` as (width, height).

A box's kind says whether it is plain, a crowd (COCO) or difficult (Pascal VOC). Its fill is the share of the box that
the object covers.
"""
Truths = list[Truth]
"""The true boxes of a batch, image by image."""
Found = dict[str, Tensor]
"""One image's detections: `boxes` as shares of its sides, with their `scores` and `labels`."""
_ZOOM = 1.3  # the most that training zooms in or out
_LEAST_VISIBLE = 0.3  # the share of a box that must stay in view


def _truth_of(path: Path, boxes: Sequence[Box], labels: Mapping[str, int], steps: Preprocessing) -> Truth:
    """Return an image's boxes as tensors. `labels` has the label of each case-folded class name.

    `steps` says how the image is prepared for the model, and `steps.stored` is its (height, width) after that.
    """
    corners = torch.tensor([box.corners for box in boxes]).reshape(-1, 4)
    size = torch.tensor(image_size(str(path))[::-1])  # as (width, height)
    if steps.crop_mode == "corner":  # the image is padded below and to the right, and that counts as part of it
        input_size = torch.tensor(steps.stored[::-1])
        # In the original's pixels, this is the smallest size that holds the image and has the input's proportions.
        padded_size = input_size * (size / input_size).max()
        corners *= (size / padded_size).repeat(2)
        size = padded_size
    return {
        "boxes": corners,
        "labels": torch.tensor([labels[box.name.casefold()] for box in boxes], dtype=torch.long),
        "kinds": torch.tensor([box.kind for box in boxes], dtype=torch.long),
        "size": size,
        "fills": torch.tensor([box.fill for box in boxes]),
    }


def _split_indices(names: Sequence[str]) -> dict[str, Tensor]:
    """Return the indices of each split's images. `names` has the name of each image's split.

    If there is only one split, it is used for training, whatever its name.
    """
    splits = {split: torch.tensor([i for i, name in enumerate(names) if name == split]) for split in set(names)}
    if "train" in splits:
        return splits
    if len(splits) > 1:
        raise ParingError(f"the folder has {' and '.join(sorted(splits))} images, but none for training")
    return {"train": splits[names[0]]}


def _moved(truth: Truth, scale: Tensor, shift: Tensor) -> Truth:
    """Return an image's boxes after its zoom and shift, without those that have mostly left the view.

    `scale` and `shift` are (x, y). They map a point of the new image to the old one, so the boxes take the inverse.
    """
    on_grid = 2 * truth["boxes"].reshape(-1, 2, 2) - 1  # `affine_grid` counts from -1 to 1
    # Undo the shift and the scale, and go back to shares from 0 to 1.
    # A mirrored image has a negative scale, which swaps left and right. Sorting puts the corners back in order.
    corners = (((on_grid - shift) / scale + 1) / 2).sort(1).values
    clipped = corners.clamp(0, 1)
    # The boxes are [boxes, two corners, x and y], so the difference of the corners is the width and the height.
    whole_area = corners.diff(dim=1).prod(2)[:, 0]
    visible_area = clipped.diff(dim=1).prod(2)[:, 0]
    is_visible = visible_area > _LEAST_VISIBLE * whole_area
    moved = truth | {"boxes": clipped.flatten(1)}
    return moved | {key: moved[key][is_visible] for key in ("boxes", "labels", "kinds", "fills")}


def _augmented(
    pixels: Tensor, truths: Truths, generator: torch.Generator, *, zooms: bool, flip: bool
) -> tuple[Tensor, Truths]:
    """Zoom and shift each image at random if `zooms`, and mirror half if `flip`. `pixels` is bytes, channels last."""
    # Four uniform numbers for each image: for its zoom, its shifts in x and in y, and whether it is mirrored.
    zoom, *shifts, mirror = torch.rand(4, len(pixels), generator=generator)
    # The scale lies between 1 / _ZOOM and _ZOOM. The shift is at most the margin that the zoom adds or cuts off.
    most_zoom = _ZOOM if zooms else 1.0
    scale = (most_zoom ** (2 * zoom - 1))[:, None].repeat(1, 2)
    shift = (2 * torch.stack(shifts, 1) - 1) * (1 - scale).abs()
    if flip:
        scale[mirror < 0.5, 0] *= -1
    images = pixels.permute(0, 3, 1, 2).float()
    affine_matrices = torch.cat([scale.diag_embed(), shift[..., None]], 2)  # [images, 2, 3]
    grid = F.affine_grid(affine_matrices, list(images.shape), align_corners=False)
    pixels = F.grid_sample(images, grid, align_corners=False)
    # The images go back to bytes with their channels last, and their boxes get the same zoom and shift.
    return pixels.round().byte().permute(0, 2, 3, 1).contiguous(), list(map(_moved, truths, scale, shift))


class BoxData(ImageData):
    """Images whose target holds a `Truth` for each. They stay in memory if `data.memory_mb` allows."""

    augments_on_device = False
    has_fixed_shapes = False  # each image has its own number of boxes

    def __init__(
        self,
        annotations: Annotations,
        classes: Sequence[str],
        steps: Preprocessing,
        settings: DataConfig,
        progress: Progress,
    ) -> None:
        if settings.transforms or settings.skip_unreadable:
            raise ParingError("data.transforms and data.skip_unreadable are not for images with boxes")
        paths = sorted(annotations.splits, key=lambda path: (path.stem, path))
        require_readable(list(map(str, paths)), skip=False)
        label_of_name = {name.casefold(): label for label, name in enumerate(classes)}
        self.truths = [_truth_of(path, annotations.boxes.get(path, []), label_of_name, steps) for path in paths]

        def read(index: int) -> Pixels:
            try:
                return steps.read(str(paths[index]))
            except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
                raise ParingError(f"cannot use {paths[index]}: {error}") from error

        # Decode the images on several threads, with a progress bar.
        decoded = mapped(
            read, counted(range(len(paths)), "Reading images", progress), reading_threads(settings.workers)
        )
        # `gather` stacks the images and hashes each. The stack is empty if it would not fit in memory.
        pixels, hashes, _ = gather(decoded, len(paths), steps, settings.memory_mb)
        images = torch.from_numpy(pixels) if len(pixels) else read  # images that do not fit are read on demand

        digest = hashlib.sha256()  # the data's fingerprint, which covers the images and their boxes
        for image_hash, truth in zip(hashes.tolist(), self.truths, strict=True):
            boxes = [truth[key].tolist() for key in ("boxes", "labels", "kinds", "size")]
            digest.update(repr((image_hash, boxes)).encode())
        splits = _split_indices([annotations.splits[path] for path in paths])
        strata = torch.zeros(len(paths), dtype=torch.long)  # an image has no single class, so all get the label 0
        collection = Collection(
            list(classes), strata, splits, steps, digest.hexdigest(), images, annotations.notes, hashes
        )
        collection.complete_splits(**shares_in(settings))  # sets aside any missing validation or test split

        super().__init__(collection, **settings.picked("batch_size", "pad", "flip", "workers"))
        for name, indices in self.splits.items():
            labels = torch.cat([truth["labels"] for truth in self._truths_at(indices)])
            self.class_counts[name] = labels.bincount(minlength=len(classes)).tolist()
        self.labels = "boxes"
        # These are the task's settings that follow from the data. The exported file carries them.
        self.task = {"unlabelled": not annotations.boxes}
        if steps.crop_mode == "corner":
            self.task = {**self.task, "padded": True}
        self.unlabelled = {} if annotations.boxes else self.sizes  # the size of each split that has no labels

    def _truths_at(self, indices: Tensor) -> Truths:
        return [self.truths[index] for index in indices.tolist()]

    def _stored_batch(self, indices: Tensor, *position: object) -> Batch:
        """Return a training batch. `position` says where in the training it is, and seeds the augmentation."""
        pixels = self.collection.load(indices)
        truths = self._truths_at(indices)
        zooms = self.pad != 0
        if zooms or self.flip:
            pixels, truths = _augmented(pixels, truths, generator_for(*position), zooms=zooms, flip=self.flip)
        return pixels, Targets({"truths": truths}, len(truths))

    def _evaluation_batch(self, indices: Tensor) -> Batch:
        images, _ = super()._evaluation_batch(indices)
        return images, Targets({"truths": self._truths_at(indices)}, len(indices))
