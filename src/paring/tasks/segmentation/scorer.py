"""Scores a model that chooses a class for each pixel."""

import math
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from paring.data.images.pictures import sheet_of
from paring.records.summaries import Figures
from paring.scoring.classes import TallyScorer, whole_tally
from paring.scoring.logits import as_logits, logits_of, require_logits
from paring.scoring.scorer import ByClass, Outputs, SplitTargets, mean_loss


def _ious(right: Tensor, predicted: Tensor, true: Tensor) -> ByClass:
    """Return the IoU, which is F1 / (2 - F1), of each class that occurs or is predicted.

    The arguments are a "tally". For each class, they count the pixels that are rightly predicted as that class, all
    that are predicted as it, and all that truly have it. A class with none gives 0 / 0, which is NaN, and is left out.
    """
    f1 = 2 * right / (predicted + true)
    return {label: iou for label, iou in enumerate((f1 / (2 - f1)).tolist()) if not math.isnan(iou)}


class MaskScorer(TallyScorer):
    """Scores by mean IoU, over all pixels and the classes that occur or are predicted.

    A target is [batch, height, width], with -1 at a pixel that is not scored. The base class's `statistics` gives sums
    for one batch, and `scores` computes the figures from their totals over all batches.
    """

    metric_name = "miou"
    # What to suggest to the user if the dense model scores badly.
    likely_causes = ("the masks number the classes otherwise than in training",)

    def require_fit(self, output: Any) -> None:
        advice = ". For a segmenter, try model=torchvision model.name=lraspp_mobilenet_v3_large."
        require_logits(output, "batch", len(self.classes), "height", "width", advice=advice)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        """Return the mean cross-entropy over the labelled pixels."""
        logits = logits_of(output)
        if logits.is_cpu:
            return super().loss(logits, target)
        # On an accelerator, selecting the labelled pixels would make the training step wait for the device.
        # `as_logits` undoes any softmax that the model has applied.
        total = F.cross_entropy(
            as_logits(logits), target, ignore_index=-1, reduction="sum", label_smoothing=self.label_smoothing
        )
        return total / (target >= 0).sum().clamp_min(1)

    def scores(self, statistics: Tensor) -> Figures:
        averaged = mean_loss(statistics)
        ious = _ious(*statistics[2:].chunk(3))  # the tally follows the summed loss and the count
        return {"miou": sum(ious.values()) / len(ious), **averaged}

    def class_scores(self, outputs: Outputs, targets: SplitTargets) -> ByClass:
        """Return the IoU of each class that occurs in the targets."""
        right, predicted, true = whole_tally(outputs, targets)
        return {label: iou for label, iou in _ious(right, predicted, true).items() if true[label]}

    def picture(self, images: Iterable[Any], targets: SplitTargets, *outputs: Outputs) -> Image.Image | None:
        """Return a sheet of the first batch's images, with their true masks and those of each model."""
        first_images = next(iter(images))
        if not isinstance(first_images, Tensor):
            return None
        predicted = [logits_of(next(iter(batches))).argmax(1) for batches in outputs]
        return sheet_of(first_images, [next(iter(targets)), *predicted])
