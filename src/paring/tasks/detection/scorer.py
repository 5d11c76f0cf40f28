"""Scoring, training and comparing detectors.

A model in PyTorch gives many candidate boxes, as `boxes` [batch, candidates, 4] and `scores` [batch, candidates,
classes]. A detector of two stages, such as Faster R-CNN, has a box for each class too, so its `boxes` have four axes.
An exported file gives only the boxes that non-maximum suppression (NMS) leaves, with their `labels`.

A box is its corners (x1, y1, x2, y2), which are shares of the image's sides unless they are said to be pixels.
A `Found` is one image's detections after NMS: a dict of `boxes`, `scores` and `labels`.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from paring.errors import NothingScoredError, ParingError
from paring.graph.calls import device_of
from paring.graph.trees import in_float32, on_device
from paring.records.summaries import Figures
from paring.scoring.measures import KeptSamples
from paring.scoring.scorer import ByClass, Outputs, Scorer, evaluate
from paring.system.files import PlainData
from paring.tasks.detection import coco
from paring.tasks.detection.annotated import CROWD
from paring.tasks.detection.data import Found, Truths
from paring.tasks.detection.detectors import Candidates
from paring.tasks.detection.pictures import CONFIDENT, Column, side_by_side

_SHOWN = 4  # the number of images in the report's picture
_SAME_BOX = 0.5  # the IoU above which two boxes of a class agree
_MARGIN = 1e-6  # scores are clamped to at least this far from 0 and from 1, so that their logarithms are finite
_ADDED_SIZE = 0.02  # added to a box's size before an error is divided by it, so that tiny boxes stay bounded


def _agreement_and_distance(ours: Found, theirs: Found) -> tuple[float, float]:
    """Return the share of the confident boxes of `theirs` that `ours` has too, and the distance between the sets.

    `theirs` is the reference, and a box is confident if it scores at least `CONFIDENT`.

    If no box of `theirs` is confident, its best box counts as confident. Each box of either set adds to the distance
    its squared gap to the nearest box of the other set, or its own squared score if that is less.
    """
    same_class = theirs["labels"][:, None] == ours["labels"]
    overlaps = box_iou(theirs["boxes"], ours["boxes"]).nan_to_num(nan=0) * same_class
    our_scores = ours["scores"]
    their_scores = theirs["scores"][:, None]
    # The gap between two boxes is the difference of their scores if they coincide, and the higher score if they do not
    # overlap. In between it is a blend of the two.
    gaps = (1 - overlaps) * torch.maximum(their_scores, our_scores) + overlaps * (their_scores - our_scores).abs()
    # `gaps` is [their boxes, our boxes]. A box's own score is appended to its row, as a bound on its least gap.
    their_gaps = torch.cat([gaps, their_scores], 1).amin(1)
    our_gaps = torch.cat([gaps.T, our_scores[:, None]], 1).amin(1)
    distance = float(their_gaps.square().sum()) + float(our_gaps.square().sum())
    if not len(their_scores):
        return 1.0, distance
    is_confident = theirs["scores"] >= min(CONFIDENT, float(their_scores.max()))
    is_matched = (overlaps[is_confident] > _SAME_BOX).any(1)
    return int(is_matched.sum()) / len(is_matched), distance


def _training_truths(target: Any, device: torch.device) -> Truths:
    """Return each image's boxes and labels, without the boxes that mark a crowd."""
    truths = on_device(target.value["truths"], device)
    return [{key: truth[key][truth["kinds"] != CROWD] for key in ("boxes", "labels")} for truth in truths]


@dataclass(frozen=True)
class BoxScorer(Scorer):
    """Scores by mAP.

    A target holds each image's true boxes under `truths`. If training imitates the dense model, it also holds that
    model's output under `dense`. `criterion` is the model's own loss of its raw output and the true boxes, if it
    has one.
    """

    classes: Sequence[str]
    metric_name: str
    suppression: PlainData
    """The settings of NMS, which are the same in the exported file and here. See `targets.onnx.suppression`."""
    criterion: Callable[[Any, Truths], Tensor] | None = None
    imitates_evaluation: bool = False  # if set, the model trains in evaluation mode, as the imitated one ran
    most_blocks = 10  # for the score's error bar, the images are divided into at most this many blocks
    likely_causes = ("the classes are in another order than in training (data.classes sets it)",)

    def require_fit(self, output: Any) -> None:
        width = output["scores"].shape[2]
        if width != len(self.classes):
            raise ParingError(
                f"the detector scores {width} classes, but the data has {len(self.classes)}; see data.classes"
            )

    @staticmethod
    def gist(output: Candidates) -> Tensor:
        """Return a summary of the output, on which to measure how much compression has changed it.

        For each image and class, it is the sum of the boxes' corners, weighted by the squared scores. Rounding may
        reorder the candidates, or move those that hold no object. Neither changes the detections, and neither changes
        this summary.
        """
        boxes = output["boxes"]
        weights = output["scores"].square()
        # The axes are b: image, n: candidate, c: class, k: corner. With two stages, each class has its own box.
        return torch.einsum("bnc,bnk->bck" if boxes.dim() == 3 else "bnc,bnck->bck", weights, boxes)

    def _suppressed(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, scores and labels that NMS leaves of one image's candidates.

        `scores` is [candidates, classes]. `boxes` is [candidates, 4], or [candidates, classes, 4] with two stages.
        """
        settings = self.suppression
        if settings["best_only"]:  # a candidate counts only for its best class
            scores, labels = scores.max(1, keepdim=True)
        else:
            labels = torch.arange(scores.shape[1]).expand_as(scores)
        # `labels` now has the shape of `scores`. Expand the boxes likewise, so that each score has its own box.
        boxes = (boxes if boxes.dim() == 3 else boxes[:, None]).expand(*scores.shape, 4)
        # Only the best pairs of a candidate and a class go into NMS. `best` holds their rows and their columns.
        scores, places = scores.flatten().topk(min(settings["candidates"], scores.numel()))
        best = torch.unravel_index(places, labels.shape)
        boxes = boxes[best]
        labels = labels[best]
        kept = batched_nms(boxes, scores, labels, settings["iou"])[: settings["most"]]
        return boxes[kept], scores[kept], labels[kept]

    def detections(self, output: Candidates) -> list[Found]:
        """Return each image's boxes after NMS, by falling score."""
        found = []
        all_boxes = output["boxes"].detach().float().cpu()
        all_scores = output["scores"].detach().float().cpu()
        for index, (boxes, scores) in enumerate(zip(all_boxes, all_scores, strict=True)):
            if "labels" in output:  # a file has run NMS itself, and gives pixels
                # The size is (height, width), and the corners need (width, height, width, height).
                boxes = boxes / torch.tensor(self.suppression["size"][::-1]).repeat(2)
                labels = output["labels"][index]
            else:
                boxes, scores, labels = self._suppressed(boxes, scores)
            # Drop the boxes that score too low, and those with no area.
            is_kept = (scores > self.suppression["least_score"]) & (boxes[:, 2:] > boxes[:, :2]).all(1)
            found.append({"boxes": boxes[is_kept], "scores": scores[is_kept], "labels": labels[is_kept]})
        return found

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        """Return the divergence of the scores from the teacher's, plus the boxes' errors relative to their sizes.

        A box's error is weighted by how sure the teacher is that the box holds an object.
        """
        teacher = on_device(teacher, output["scores"].device)
        # In a detector of two stages, the teacher's proposals differ from the model's, so their candidates cannot be
        # paired. Only the raw outputs of the first stage are compared.
        if output["boxes"].dim() == 4:
            pairs = ((output["raw"][key].float(), teacher["raw"][key]) for key in ("objectness", "deltas"))
            # Each output's mean squared error is taken as a share of the teacher's variance.
            return torch.stack([(x - y).square().mean() / y.var() for x, y in pairs]).mean()
        ours = output["scores"].float().clamp(_MARGIN, 1 - _MARGIN)
        theirs = teacher["scores"].float().clamp(_MARGIN, 1 - _MARGIN)
        # This is the KL divergence between two Bernoulli distributions, for each candidate and class.
        divergence = theirs * (theirs / ours).log() + (1 - theirs) * ((1 - theirs) / (1 - ours)).log()
        weights = theirs.amax(2).square()  # for each candidate, the square of the teacher's best score
        # The sizes are (width, height, width, height), to match the corners.
        sizes = (teacher["boxes"][..., 2:] - teacher["boxes"][..., :2]).repeat(1, 1, 2)
        errors = ((output["boxes"] - teacher["boxes"]).abs() / (sizes + _ADDED_SIZE)).sum(2)
        # Divide by roughly the number of objects. Adding 1 for each image keeps the divisor above zero.
        return (divergence.sum() + (weights * errors).sum()) / (weights.sum() + len(ours))  # type: ignore[no-any-return]

    @contextmanager
    def showing(self, model: Any, target: Any) -> Iterator[None]:
        """Give the true boxes to a model that computes its loss in its forward pass."""
        if "dense" not in target.value:
            model.box_decoder.truths = _training_truths(target, device_of(model))
        try:
            yield
        finally:
            model.box_decoder.truths = None

    def loss(self, output: Any, target: Any) -> Tensor:
        """Return the imitation loss if the target holds the dense model's output, or else the model's own loss."""
        if "dense" in target.value:
            return self.imitation(output, target.value["dense"])
        if self.criterion is None:
            raise ParingError(
                "this detector has no loss of its own: give task.loss, or its trained weights as weights="
            )
        return self.criterion(in_float32(output["raw"]), _training_truths(target, output["scores"].device))

    def statistics(self, output: Any, target: Any) -> Any:
        """Return each image's matches, with the numbers of missed boxes, of true boxes and of images.

        The loss that is reported is the share of the true boxes that have no match at an IoU of 0.5.
        """
        # In a distributed run, a process that has run out of batches gets a target of length zero. The slice then drops
        # all its images.
        images = [*map(coco.matches_of, self.detections(output), target.value["truths"])][: len(target)]
        # An image has an entry of COCO's evaluation for each (class, size range). Size range 0 holds the boxes of every
        # size. "gt" means true boxes and "dt" detections. Row 0 of `dtMatches` and `dtIgnore` is for an IoU of 0.5.
        of_any_size = [entry for image in images for (_, size_range), entry in image.items() if size_range == 0]
        true_count = sum((entry["gtIgnore"] == 0).sum() for entry in of_any_size)
        matched = sum(((entry["dtMatches"][0] > 0) & ~entry["dtIgnore"][0]).sum() for entry in of_any_size)
        sums = torch.tensor([true_count - matched, true_count, len(images)], dtype=torch.float64)
        return KeptSamples(sums, pairs=images)  # mAP cannot be summed over batches, so the matches are kept

    def scores(self, statistics: Any) -> Figures:
        """Return the mAPs, the loss and the number of images, from the `statistics` of all batches added together."""
        missed, true_count, image_count = statistics.sums.tolist()
        if true_count < 0.5:  # the count is a float, so this means none
            raise NothingScoredError("a split has no true box to score by; give it more images")
        _, precisions = coco.precisions(statistics.pairs)
        # The axes are [IoU thresholds, classes, size ranges]. Threshold 0 is an IoU of 0.5, and range 0 is all sizes.
        by_metric = {
            "map": precisions[..., 0],
            "map50": precisions[0, :, 0],
            "map_small": precisions[..., 1],
            "map_medium": precisions[..., 2],
            "map_large": precisions[..., 3],
        }
        scores = {name: float(np.nanmean(values)) for name, values in by_metric.items() if not np.isnan(values).all()}
        return scores | {"loss": missed / true_count, "count": image_count}

    def class_scores(self, outputs: Outputs, targets: Iterable[Any]) -> ByClass:
        """Return the average precision of each class that has a true box."""
        images = [image for batch in map(self.statistics, outputs, targets) for image in batch.pairs]
        labels, precisions = coco.precisions(images)
        # The axes are as in `scores`.
        means = precisions[0, :, 0] if self.metric_name == "map50" else precisions[..., 0].mean(0)
        return {label: float(mean) for label, mean in zip(labels, means, strict=True) if not np.isnan(mean)}

    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        """Return the summed agreement with the reference's detections, the summed distance, and the number of images.

        An image's agreement is the share of the reference's confident boxes that `output` has too.
        """
        by_image = map(_agreement_and_distance, self.detections(output), self.detections(reference))
        shares, distances = zip(*by_image, strict=True)
        return torch.tensor([sum(shares), sum(distances), len(shares)])

    def picture(
        self, images: Iterable[Tensor], targets: Iterable[Any], dense: Outputs, shipped: Outputs
    ) -> Image.Image:
        """Return a sheet of the images on which the shipped boxes are furthest from the dense ones."""
        batches = zip(images, map(self.detections, dense), map(self.detections, shipped), strict=True)
        # A column of the sheet is (image, dense boxes, shipped boxes).
        # An image is cloned so that it does not keep its whole batch in memory.
        columns = ((x.clone(), theirs, ours) for batch in batches for x, theirs, ours in zip(*batch, strict=True))

        def distance(column: Column) -> float:
            _, theirs, ours = column
            return _agreement_and_distance(ours, theirs)[1]

        return side_by_side(heapq.nlargest(_SHOWN, columns, key=distance), self.classes)

    def skill(self, outputs: Outputs, targets: Iterable[Any]) -> float:
        """Return the square root of mAP at IoU 0.5. Random boxes score almost 0, so even a low mAP shows skill."""
        return float(evaluate(self, outputs, targets)["map50"] ** 0.5)
