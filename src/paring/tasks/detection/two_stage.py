"""Faster R-CNN with tensors of fixed sizes, so that it exports and runs in batches as the other detectors do.

The first stage, the region proposal network (`rpn`), gives each anchor box an objectness and four deltas that adjust
it. The best adjusted boxes are the proposals. The second stage (`roi_heads`) gives each proposal a score and four
offsets for each class. A level is one feature map of the feature pyramid (FPN). NMS is non-maximum suppression.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import roi_align

from paring.graph.trees import NamedTensors
from paring.tasks.detection.data import Truths
from paring.tasks.detection.detectors import AnchorDecoder, Candidates, apply_deltas

_ROUNDS = 12  # the rounds of suppression; each settles one more link in a chain of boxes that overlap


def _survivors(boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
    """Return [batch, boxes], which is true for each box that NMS keeps, by Cluster-NMS (Zheng et al., 2021).

    `boxes` is [batch, boxes, 4], sorted by falling score. Only the boxes that are `valid` take part.
    """

    def overlap(axis: int) -> Tensor:  # the length that each pair of boxes shares, along x (0) or y (1)
        ends = torch.minimum(boxes[:, :, None, axis + 2], boxes[:, None, :, axis + 2])
        starts = torch.maximum(boxes[:, :, None, axis], boxes[:, None, :, axis])
        return (ends - starts).clamp_min(0)

    intersections = overlap(0) * overlap(1)
    areas = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    unions = areas[:, :, None] + areas[:, None] - intersections
    # The entry [image, i, j] is 1 if box i scores higher than box j, and overlaps it by more than `iou`.
    suppresses = (intersections > iou * unions).to(boxes.dtype).triu(1)
    kept = valid
    for _ in range(_ROUNDS):
        # For each box, the product counts the boxes that the last round kept and that suppress it. There must be none.
        kept = valid & ((kept[:, None].to(boxes.dtype) @ suppresses)[:, 0] == 0)
    return kept


def _best(boxes: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each image's `count` best boxes, or all if it has fewer, with their scores."""
    scores, order = scores.topk(min(count, scores.shape[1]))
    return boxes.gather(1, order[..., None].expand(-1, -1, 4)), scores


class Proposals(nn.Module):
    """Turns the first stage's outputs into proposals, and pools the features within each."""

    is_opaque = True  # asks Paring's tracer not to look inside this module
    anchors: Tensor

    def __init__(self, model: Any, decoder: AnchorDecoder) -> None:
        super().__init__()
        rpn = model.rpn
        pool = model.roi_heads.box_roi_pool
        self.register_buffer("anchors", decoder.anchors, persistent=False)
        self.count_before_nms = rpn._pre_nms_top_n["testing"]  # how many boxes are kept of each level
        self.count_after_nms = rpn._post_nms_top_n["testing"]  # how many are kept of all the levels together
        self.iou = rpn.nms_thresh
        self.least_score = rpn.score_thresh
        self.least_side = rpn.min_size
        self.sides = decoder.sides  # the image's (width, height, width, height), in the order of a box's corners
        self.levels = len(pool.featmap_names)  # how many of the feature maps are pooled from
        self.size = pool.output_size  # the (height, width) to which each proposal's features are pooled
        self.samples = pool.sampling_ratio  # the points along each side of a pooled cell that are averaged
        # A box with the canonical side is pooled from the map whose stride is 2 to the canonical power.
        self.canonical_side = pool.canonical_scale
        self.canonical_power = pool.canonical_level

    def _pooled(self, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """Pool each box's features from the feature map whose level suits the box's size.

        To keep the tensors' sizes fixed, every box is pooled from every level, and the right result is then selected.
        """
        image_indices = torch.arange(boxes.shape[0], device=boxes.device)[:, None, None].expand(-1, boxes.shape[1], 1)
        # `roi_align` takes each box as (image index, left, top, right, bottom).
        regions = torch.cat([image_indices.to(boxes.dtype), boxes], 2).flatten(0, 1)
        # A map's stride is the image's height over the map's height, rounded up.
        strides = [(self.sides[1] + x.shape[2] - 1) // x.shape[2] for x in maps[: self.levels]]
        powers = [(int(stride) - 1).bit_length() for stride in strides]  # log2 of each stride, rounded up
        # A box's side is that of a square with the same area.
        side = ((regions[:, 3] - regions[:, 1]) * (regions[:, 4] - regions[:, 2])).sqrt()
        # The rule of FPN: a box of the canonical side uses the canonical level, and one twice as large the next level.
        # The 1e-6 guards against rounding, as in torchvision.
        suitable_power = (self.canonical_power + (side / self.canonical_side).log2() + 1e-6).floor()
        level = suitable_power.clamp(powers[0], powers[-1]) - powers[0]
        by_level = (
            roi_align(x, regions, self.size, 2.0**-power, self.samples) for x, power in zip(maps, powers, strict=False)
        )
        pooled = next(by_level)
        for index, features in enumerate(by_level, 1):
            pooled = torch.where((level == index)[:, None, None, None], features, pooled)
        return pooled  # type: ignore[no-any-return]

    def forward(
        self, maps: Sequence[Tensor], logits: Sequence[Tensor], deltas: Sequence[Tensor]
    ) -> tuple[Tensor, NamedTensors]:
        """Return the pooled features of every proposal, and a dict of the first stage's outputs.

        Each argument has a tensor for each level: `logits` [batch, anchors, height, width], and `deltas` with four
        channels for each anchor. In the dict, `kept` is 1 for a real proposal, and 0 for one that only fills a place.
        """
        logits = [x.permute(0, 2, 3, 1).flatten(1) for x in logits]  # each becomes [batch, all the level's anchors]
        # The raw outputs are kept for the loss. They have a row for each anchor of every level.
        raw = {
            "objectness": torch.cat(logits, 1),
            "deltas": torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4) for x in deltas], 1),
        }
        # Adjust the anchors, and clip the resulting boxes to the image.
        boxes = apply_deltas(self.anchors, raw["deltas"].detach().float(), weights=(1, 1, 1, 1)).clamp_min(0)
        boxes_by_level = boxes.minimum(boxes.new_tensor(self.sides)).split([x.shape[1] for x in logits], 1)
        all_boxes = []
        all_scores = []
        for level_boxes, objectness in zip(boxes_by_level, logits, strict=True):
            boxes, scores = _best(level_boxes, objectness.detach().float().sigmoid(), self.count_before_nms)
            is_valid = ((boxes[..., 2:] - boxes[..., :2]).amin(2) >= self.least_side) & (scores >= self.least_score)
            all_boxes.append(boxes)
            # A suppressed box keeps its place, so that the sizes stay fixed, and gets a score of -1.
            all_scores.append(torch.where(_survivors(boxes, is_valid, self.iou), scores, -1))
        boxes, scores = _best(torch.cat(all_boxes, 1), torch.cat(all_scores, 1), self.count_after_nms)
        return self._pooled(maps, boxes), raw | {"proposals": boxes, "kept": (scores >= 0).to(boxes.dtype)}


def _second_stage_losses(heads: Any, raw: Any, targets: Truths) -> Any:
    """Return Fast R-CNN's losses of the classes and of the boxes, on a sample of the proposals that were kept."""
    proposals = raw["proposals"]
    true_boxes = [target["boxes"] for target in targets]
    matches, labels = heads.assign_targets_to_proposals(proposals, true_boxes, [target["labels"] for target in targets])
    labels = torch.stack(labels).masked_fill(raw["kept"] == 0, -1)  # the label -1 is never sampled
    chosen = heads.subsample(labels)
    matched_boxes = [
        # An image without true boxes has only background, so its proposals stand in and add nothing to the loss.
        boxes[places] if len(boxes) else proposed
        for boxes, places, proposed in zip(true_boxes, matches, proposals, strict=True)
    ]

    def sampled(rows: Iterable[Tensor]) -> Tensor:
        return torch.cat([row[indices] for row, indices in zip(rows, chosen, strict=True)])

    true_offsets = heads.box_coder.encode_single(sampled(matched_boxes), sampled(proposals))
    return fastrcnn_loss(sampled(raw["logits"]), sampled(raw["offsets"]).flatten(1), [sampled(labels)], [true_offsets])


class TwoStageDecoder(AnchorDecoder):
    """Decodes Faster R-CNN. Each class has a box of its own, so `boxes` is [batch, proposals, classes, 4].

    `first` is the model's first label that counts as a class. It is 1 to leave out the background, and otherwise 0.
    """

    def __init__(self, model: Any, size: Sequence[int], first: int) -> None:
        super().__init__(model, size, first)
        self.proposals = Proposals(model, self)
        self.weights = model.roi_heads.box_coder.weights

    def run(self, model: Any, images: Tensor) -> Candidates:
        maps = self.features(model, images)
        pooled, first_stage = self.proposals(maps, *model.rpn.head(maps))
        # The predictor gives the logits and the offsets.
        return self(first_stage, *model.roi_heads.box_predictor(model.roi_heads.box_head(pooled)))  # type: ignore[no-any-return]

    def forward(self, raw: NamedTensors, logits: Tensor, offsets: Tensor) -> Candidates:  # type: ignore[override]
        """Return the boxes and scores. `logits` and `offsets` come with a row for each proposal of every image."""
        shape = (-1, raw["kept"].shape[1], logits.shape[1])  # [batch, proposals, classes with the background]
        logits = logits.reshape(shape)
        offsets = offsets.reshape(*shape, 4)
        boxes = apply_deltas(raw["proposals"][:, :, None], offsets, self.weights)[:, :, self.first :]
        scores = logits.softmax(2) * raw["kept"][..., None]  # a proposal that only fills a place scores zero
        return self.as_candidates(boxes, scores, raw | {"logits": logits, "offsets": offsets})

    def loss(self, model: Any, raw: Any, truths: Truths) -> Tensor:
        """Return the model's own loss, except that the true boxes are not added to the proposals."""
        targets = self.targets(truths)
        anchors = [self.anchors.to(raw["deltas"])] * len(targets)
        labels, matched = model.rpn.assign_targets_to_anchors(anchors, targets)
        first_stage = model.rpn.compute_loss(
            raw["objectness"].reshape(-1, 1),
            raw["deltas"].flatten(0, 1),
            labels,
            model.rpn.box_coder.encode(matched, anchors),
        )
        return torch.stack([*first_stage, *_second_stage_losses(model.roi_heads, raw, targets)]).nan_to_num(nan=0).sum()
