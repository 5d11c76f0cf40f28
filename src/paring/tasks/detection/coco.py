"""COCO's mean average precision, by pycocotools. Each image's boxes are matched once, and any set is then ranked."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import box_convert

from paring.errors import ParingError
from paring.tasks.detection.annotated import CROWD, DIFFICULT

_NO_SIZE = 1e11  # an area beyond every range of COCO's, which makes it ignore a box
_KEPT = ("dtScores", "dtMatches", "dtIgnore", "gtIgnore")
Matches = dict[tuple[int, int], dict[str, Any]]
"""For each class and range of sizes, the matches of one image."""


def _evaluation(*sides: list[dict[str, Any]]) -> Any:
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError as error:
        raise ParingError(
            "task=detection needs the detection extra: pip install '.[detection]' in Paring's folder"
        ) from error
    sets = []
    for side in sides:
        labels = {box["category_id"] for boxes in sides for box in boxes}
        sets.append(COCO())
        sets[-1].dataset = {"images": [{"id": 0}], "annotations": side, "categories": [{"id": n} for n in labels]}
        sets[-1].createIndex()
    evaluation = COCOeval(*sets, iouType="bbox") if sets else COCOeval(iouType="bbox")
    evaluation.params.maxDets = [100]
    return evaluation


def matches_of(found: Mapping[str, Tensor], truth: Mapping[str, Tensor]) -> Matches:
    """Match one image's boxes, in the pixels of the original image, by which COCO tells small objects from large."""

    def listed(side: Mapping[str, Tensor], extra: str) -> list[dict[str, Any]]:
        boxes = box_convert(side["boxes"].cpu() * truth["size"].cpu().repeat(2), "xyxy", "xywh").tolist()
        rows = enumerate(zip(boxes, side["labels"].tolist(), side[extra].tolist(), strict=True), 1)
        return [
            {"id": n, "image_id": 0, "category_id": label, "bbox": box, "area": box[2] * box[3], "score": more}
            for n, (box, label, more) in rows
        ]

    true = [
        box | {"iscrowd": box["score"] == CROWD} | ({"area": _NO_SIZE} if box["score"] == DIFFICULT else {})
        for box in listed(truth, "kinds")
    ]
    for box, fill in zip(true, truth["fills"].tolist() if "fills" in truth else (), strict=False):
        if box["area"] != _NO_SIZE:
            box["area"] *= fill
    with redirect_stdout(io.StringIO()):
        (evaluation := _evaluation(true, listed(found, "scores"))).evaluate()
    ranges = evaluation.params.areaRng
    return {
        (int(e["category_id"]), ranges.index(e["aRng"])): {key: e[key] for key in _KEPT}
        for e in evaluation.evalImgs
        if e
    }


def precisions(images: Sequence[Matches]) -> tuple[list[int], NDArray[np.float64]]:
    """Return the classes, and their average precisions as [IoU thresholds, classes, sizes]. NaN marks no true box."""
    labels = sorted({label for image in images for label, _ in image})
    if not labels:
        return [], np.full((10, 0, 4), np.nan)
    with redirect_stdout(io.StringIO()):
        evaluation = _evaluation()
        evaluation.params.catIds, evaluation.params.imgIds = labels, list(range(len(images)))
        evaluation.evalImgs = [image.get((label, size)) for label in labels for size in range(4) for image in images]
        evaluation._paramsEval = evaluation.params
        evaluation.accumulate()
    found = evaluation.eval["precision"][..., 0].mean(1)
    return labels, np.where(found < 0, np.nan, found)
