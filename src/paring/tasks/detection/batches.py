"""Reads the batches of images and boxes that a caller passes to `paring.compress`, into the form that Paring scores.

A `Truth` is a dict of one image's true `boxes`, their `labels` and `kinds`, and the image's `size`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert

from paring.config.schema import DataConfig
from paring.data.batches import Data
from paring.errors import ParingError
from paring.graph.trees import tensors_in
from paring.sources.objects import Objects
from paring.sources.taken import loader_data
from paring.system.progress import Progress
from paring.tasks.detection.data import Truth
from paring.tasks.detection.detectors import as_detector
from paring.tasks.detection.models import decoder_for

_UNREAD_BOX_KEYS = {"bbox", "bboxes", "annotation", "annotations", "objects"}  # keys of boxes that Paring does not read
_BAD_TARGET_MESSAGE = (
    "a detector's labels must be a list with a dict for each image: its `boxes` as corners in pixels, and their "
    "`labels`. To compare with the dense model's boxes instead, add labels=lambda batch: None"
)


def _first_of(batch: Mapping[str, Any], *keys: str) -> Any:
    return next((batch[key] for key in keys if key in batch), None)


def _images_and_targets(batch: Any) -> tuple[Any, Any]:
    """Return the images of a caller's batch, and its targets if it has any.

    The batch is a dict with the keys that a library gives it, a pair of images and targets, or the images alone.
    """
    if isinstance(batch, Mapping):
        images = _first_of(batch, "pixel_values", "img", "images", "image")
        return images, _first_of(batch, "labels", "targets", "target", "bboxes")
    if isinstance(batch, list | tuple) and not _is_image(batch[0]):
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None


def _is_image(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 3


def _as_input(image: Tensor, size: Sequence[int]) -> Tensor:
    """Return an image as a batch of one, in floats and of this size."""
    batch = image[None] / 255 if image.dtype == torch.uint8 else image[None].float()
    return batch if batch.shape[2:] == tuple(size) else F.interpolate(batch, size, mode="bilinear", antialias=True)


def read_batch(images: Any, targets: Any, size: Sequence[int] | None) -> tuple[Tensor, Any]:
    """Return a caller's images as one tensor, and their true boxes under the key `truths`.

    `targets` is the batch's labels, if it has any: for each image, a dict of `boxes` in pixels and their `labels`.
    Every image is stretched to `size`, or to the size of the first image if `size` is None.
    """
    if images is None or not all(map(_is_image, images)):
        raise ParingError("a detector's batch must hold images as [channels, height, width]; see `inputs` and `labels`")
    pixels = torch.cat([_as_input(image, size or images[0].shape[1:]) for image in images])
    sizes = [torch.tensor([image.shape[2], image.shape[1]]) for image in images]  # as (width, height)
    if isinstance(targets, list | tuple) and any(isinstance(target, Mapping) for target in targets):
        truths = [_truth_of(target, image_size) for target, image_size in zip(targets, sizes, strict=True)]
    elif tensors_in(targets):  # there are labels, but in another form
        raise ParingError(_BAD_TARGET_MESSAGE)
    else:  # there are no labels
        truths = [{"size": image_size} for image_size in sizes]
    return pixels, {"truths": truths}


def _truth_of(target: object, size: Tensor) -> Truth:
    """Read one image's target, and return it with its boxes as corners, in shares of the image's `size`.

    `size` is (width, height). A target without `boxes` means an image with no object, as in torchvision's COCO.
    """
    if not isinstance(target, Mapping) or ("boxes" not in target and target.keys() & _UNREAD_BOX_KEYS):
        raise ParingError(_BAD_TARGET_MESSAGE)
    boxes = torch.as_tensor(target.get("boxes", ())).reshape(-1, 4).float()
    if "class_labels" in target:  # as transformers' processors write them: centres and sizes, as shares
        boxes = box_convert(boxes, "cxcywh", "xyxy")
        labels = target["class_labels"]
    else:
        boxes = boxes / size.repeat(2)
        labels = target.get("labels", ())
    labels = torch.as_tensor(labels).long().flatten()
    if len(labels) != len(boxes):
        raise ParingError(_BAD_TARGET_MESSAGE)
    # A box's kind is 0 for a single object, and 1 for a crowd of them, as in COCO.
    kinds = torch.as_tensor(target.get("iscrowd", torch.zeros_like(labels))).long()
    return {"boxes": boxes, "labels": labels, "size": size, "kinds": kinds}


def take_boxes(objects: Objects, settings: DataConfig, progress: Progress) -> Data:
    """Return the caller's batches with their boxes, and make `objects.model` a detector for images of their size."""

    def read(batch: Any, size: Sequence[int] | None) -> tuple[Tensor, Any]:
        # Read a batch with the caller's functions `inputs` and `labels`, where those are given.
        images, targets = (objects.inputs(batch), None) if objects.inputs else _images_and_targets(batch)
        return read_batch(images, objects.labels(batch) if objects.labels else targets, size)

    model = objects.model.float()
    loaders = objects.loaders(settings)
    images, first_target = read(next(iter(loaders.loaders["test"])), size=None)
    size = images.shape[2:]  # every image is stretched to the size of the first
    # A model of Ultralytics has its classes in `names`.
    names = list(model.names.values()) if hasattr(model, "names") else objects.output_names  # type: ignore[operator]
    # This changes the model in place. `first` is the label that a torchvision detector has for the data's class 0.
    # It is 0 since the caller's labels are the model's own, which count the background.
    as_detector(model, decoder_for(model, size, objects.decode, first=0))
    data = loader_data(loaders, progress, labels="boxes", reading=lambda batch: read(batch, size))
    # The task's settings say whether there are labels. Without any, a `Truth` has only a `size`.
    data.task = {"unlabelled": "boxes" not in first_target["truths"][0]}
    data.classes = names
    data.class_counts = {split: [0] * len(names) for split in data.class_counts}  # the boxes are not counted
    return data
