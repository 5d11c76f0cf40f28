"""COCO's mean average precision, by pycocotools.

Each image's found boxes are matched with its true boxes once. Any set of images can then be scored from those matches.
"""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import box_convert

from paring.errors import ParingError
from paring.system.files import PlainData
from paring.tasks.detection.annotated import CROWD, DIFFICULT
from paring.tasks.detection.data import Found, Truth

_IGNORED_AREA = 1e11  # an area beyond every range of COCO's, which makes it ignore a box
_SIZE_RANGES = 4  # the ranges of area: all, small, medium and large
_MOST_DETECTIONS = 100  # the most found boxes that count in one image
# The keys of pycocotools' matches that scoring needs. "dt" stands for the found boxes, and "gt" for the true ones.
_NEEDED_KEYS = ("dtScores", "dtMatches", "dtIgnore", "gtIgnore")
Matches = dict[tuple[int, int], dict[str, Any]]
"""The matches of one image, by (label, index of the range of sizes)."""


def _evaluation(*box_lists: list[PlainData]) -> Any:
    """Return pycocotools' evaluation of one image, given the list of its true boxes and that of its found boxes.

    If no lists are given, the evaluation is empty.
    """
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError as error:
        raise ParingError(
            "task=detection needs the detection extra: pip install '.[detection]' in Paring's folder"
        ) from error
    categories = [{"id": box["category_id"]} for boxes in box_lists for box in boxes]  # pycocotools drops the repeats
    indexes = []
    for boxes in box_lists:
        index = COCO()
        index.dataset = {"images": [{"id": 0}], "annotations": boxes, "categories": categories}
        index.createIndex()
        indexes.append(index)
    evaluation = COCOeval(*indexes, iouType="bbox")
    evaluation.params.maxDets = [_MOST_DETECTIONS]
    return evaluation


def _as_coco(objects: Found | Truth, size: Tensor) -> list[PlainData]:
    """Return one image's boxes as COCO's annotations, in the pixels of an image of this (width, height)."""
    boxes = box_convert(objects["boxes"].cpu() * size.cpu().repeat(2), "xyxy", "xywh").tolist()
    # A box is (x, y, width, height). Ids count from 1, since pycocotools takes the id 0 for no match.
    return [
        {"id": number, "image_id": 0, "category_id": label, "bbox": box, "area": box[2] * box[3]}
        for number, (box, label) in enumerate(zip(boxes, objects["labels"].tolist(), strict=True), 1)
    ]


def matches_of(found: Found, truth: Truth) -> Matches:
    """Match one image's found boxes with its true ones.

    The boxes are scaled to the pixels of the original image, since COCO tells small objects from large by their area in
    pixels.
    """
    true_boxes = _as_coco(truth, truth["size"])
    if "fills" in truth:  # a fill is the object's area as a share of its box's
        for box, fill in zip(true_boxes, truth["fills"].tolist(), strict=False):
            box["area"] *= fill
    for box, kind in zip(true_boxes, truth["kinds"].tolist(), strict=True):
        box["iscrowd"] = kind == CROWD
        if kind == DIFFICULT:
            box["area"] = _IGNORED_AREA
    found_boxes = _as_coco(found, truth["size"])
    for box, score in zip(found_boxes, found["scores"].tolist(), strict=True):
        box["score"] = score
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = _evaluation(true_boxes, found_boxes)
        evaluation.evaluate()
    return {
        # "aRng" is the entry's range of areas, and `areaRng` lists all the ranges.
        (int(entry["category_id"]), evaluation.params.areaRng.index(entry["aRng"])): {
            key: entry[key] for key in _NEEDED_KEYS
        }
        for entry in evaluation.evalImgs
    }


def precisions(images: Sequence[Matches]) -> tuple[list[int], NDArray[np.float64]]:
    """Return the classes, and their average precisions as [IoU thresholds, classes, size ranges].

    A precision is NaN if the class has no true box in that range of sizes.
    """
    labels = sorted({label for image in images for label, _ in image})
    with redirect_stdout(io.StringIO()):
        evaluation = _evaluation()
        evaluation.params.catIds = labels
        evaluation.params.imgIds = list(range(len(images)))
        # Fill in what `evaluate()` would have left, in its order, so that `accumulate()` uses the stored matches.
        evaluation.evalImgs = [
            image.get((label, size_range)) for label in labels for size_range in range(_SIZE_RANGES) for image in images
        ]
        evaluation._paramsEval = evaluation.params
        evaluation.accumulate()
    # The axes are [IoU thresholds, recall levels, classes, size ranges, limits on detections], with one limit.
    averages = evaluation.eval["precision"][..., 0].mean(1)
    return labels, np.where(averages < 0, np.nan, averages)  # pycocotools gives -1 where there is no true box
