"""Ending a detector's file with non-maximum suppression (NMS), for which ExecuTorch has no kernel."""

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan

from paring.system.files import PlainData

OUTPUTS = ["boxes", "scores", "labels"]


def _greedy_choice(boxes: Tensor, scores: Tensor, iou: float, most: int) -> tuple[Tensor, Tensor]:
    """Return the scores and the indices of the boxes that NMS keeps, as `most` places with the best first.

    `boxes` is [candidates, 4]. A place that is left over has a score of 0.
    """
    corners = boxes.T
    areas = (corners[2:3] - corners[:1]) * (corners[3:] - corners[1:2])
    table = torch.cat([corners, areas])  # a column for each box: left, top, right, bottom and area

    def take_best(scores_left: Tensor, _: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Take the best box that is left, and set its score to zero, with those of the boxes that it overlaps."""
        score, index = scores_left.max(0, keepdim=True)
        best = table.index_select(1, index)
        sides = (torch.minimum(table[2:4], best[2:4]) - torch.maximum(table[:2], best[:2])).relu()
        shared = sides[0] * sides[1]
        is_overlapped = shared > iou * (table[4] + best[4] - shared)
        return scores_left.masked_fill(is_overlapped, 0.0).scatter(0, index, 0.0), (score, index)

    # `scan` is a loop in the file. It makes a step for each row of its last argument.
    _, (kept_scores, indices) = scan(take_best, scores, torch.zeros(most, 1))
    return kept_scores[:, 0], indices[:, 0]


class WithSuppression(nn.Module):
    """Wraps a detector, so that it gives the `OUTPUTS` that NMS leaves of a single image's candidates.

    `detector` returns a tuple of tensors, which have these `names`. The `settings` are those that
    `ExportOptions.suppression` describes.
    """

    def __init__(self, detector: nn.Module, names: list[str], settings: PlainData) -> None:
        super().__init__()
        self.detector = detector
        self.names = names
        self.settings = settings

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        settings = self.settings
        outputs = dict(zip(self.names, self.detector(*inputs), strict=True))
        boxes = outputs["boxes"][0]  # [boxes, 4], or [boxes, classes, 4] if each class has a box of its own
        scores = outputs["scores"][0]  # [boxes, classes]
        classes = scores.shape[1]
        if settings["best_only"]:
            scores, labels = scores.max(1)
            scores, indices = scores.topk(min(settings["candidates"], len(scores)))
            labels = labels.index_select(0, indices)
        else:
            # The scores are flattened, so an index is box x classes + class.
            scores, indices = scores.flatten().topk(min(settings["candidates"], scores.numel()))
            labels = indices % classes
            if boxes.dim() == 2:
                indices = indices // classes
        boxes = boxes.reshape(-1, 4).index_select(0, indices)
        # Each box is shifted by its class's number, which moves the classes apart, so that one pass serves all.
        shifted = boxes + labels[:, None].float()
        scores, kept = _greedy_choice(shifted, scores, settings["iou"], min(settings["most"], len(scores)))
        height, width = settings["size"]
        pixels = boxes.index_select(0, kept) * boxes.new_tensor([width, height, width, height])
        scores = scores.masked_fill(scores <= settings["least_score"], 0.0)
        return pixels[None], scores[None], labels.index_select(0, kept)[None]
