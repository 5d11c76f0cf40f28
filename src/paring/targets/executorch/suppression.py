"""Ending a detector's file with non-maximum suppression (NMS), for which ExecuTorch has no kernel."""

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan

from paring.system.files import PlainData

OUTPUTS = ["boxes", "scores", "labels"]


def _greedy_choice(boxes: Tensor, scores: Tensor, iou: float, most: int) -> tuple[Tensor, Tensor]:
    """Return the scores and the indices of the boxes that NMS keeps, with the best first.

    `boxes` is [candidates, 4]. A box is dropped if its intersection over union with a better one is above `iou`. Both
    results always have `most` entries. If fewer boxes are kept, the remaining entries have a score of 0.
    """
    corners = boxes.T  # its four rows are left, top, right and bottom
    widths = corners[2:3] - corners[:1]
    heights = corners[3:] - corners[1:2]
    table = torch.cat([corners, widths * heights])  # a column for each box, with its corners and then its area

    def take_best(scores_left: Tensor, _: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Take the best box that is left, and set its score and those of the boxes that it overlaps to zero.

        Return the new scores, which `scan` passes to the next step, and the box's score and index, which it collects.
        """
        score, index = scores_left.max(0, keepdim=True)
        best = table.index_select(1, index)
        # These are the corners of each box's intersection with the best one, and then its width and its height.
        right_and_bottom = torch.minimum(table[2:4], best[2:4])
        left_and_top = torch.maximum(table[:2], best[:2])
        sides = (right_and_bottom - left_and_top).relu()
        intersection = sides[0] * sides[1]
        union = table[4] + best[4] - intersection  # row 4 has the areas
        without_overlapped = scores_left.masked_fill(intersection > iou * union, 0.0)
        return without_overlapped.scatter(0, index, 0.0), (score, index)

    # `scan` stays a loop in the file. It makes a step for each row of its last argument, whose values are not used.
    _, (kept_scores, indices) = scan(take_best, scores, torch.zeros(most, 1))
    return kept_scores[:, 0], indices[:, 0]


class WithSuppression(nn.Module):
    """Wraps a detector, so that it gives the boxes that NMS keeps in a single image, with their scores and labels.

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
        # First the candidates with the highest scores are picked. A candidate is a box with one of the classes.
        if settings["best_only"]:  # a box is a candidate only with its best class
            scores, labels = scores.max(1)
            scores, indices = scores.topk(min(settings["candidates"], len(scores)))
            labels = labels.index_select(0, indices)
        else:
            # The scores are flattened, so an index is box x classes + class.
            scores, indices = scores.flatten().topk(min(settings["candidates"], scores.numel()))
            labels = indices % classes
            if boxes.dim() == 2:  # the classes share each box
                indices = indices // classes
        boxes = boxes.reshape(-1, 4).index_select(0, indices)
        # Boxes of different classes must not suppress each other. Their corners are shares of the image's size, so
        # adding the class's number moves the classes apart, and one pass serves all of them.
        shifted = boxes + labels[:, None].float()
        scores, kept = _greedy_choice(shifted, scores, iou=settings["iou"], most=min(settings["most"], len(scores)))
        height, width = settings["size"]
        boxes_in_pixels = boxes.index_select(0, kept) * boxes.new_tensor([width, height, width, height])
        scores = scores.masked_fill(scores <= settings["least_score"], 0.0)
        return boxes_in_pixels[None], scores[None], labels.index_select(0, kept)[None]  # as a batch of one image
