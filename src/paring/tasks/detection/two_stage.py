"""Faster R-CNN with tensors of fixed sizes, so that it exports and runs in batches as the other detectors do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import roi_align

from paring.tasks.detection.data import Truth
from paring.tasks.detection.detectors import AnchorDecoder, moved

_ROUNDS = 12  # of suppression; each settles one more link in a chain of boxes that overlap


def _survivors(boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
    """Return which of [batch, boxes by falling score, 4] NMS keeps, by Cluster-NMS (Zheng et al., 2021)."""
    sides = [
        (
            torch.minimum(boxes[:, :, None, a + 2], boxes[:, None, :, a + 2])
            - torch.maximum(boxes[:, :, None, a], boxes[:, None, :, a])
        ).clamp_min(0)
        for a in (0, 1)
    ]
    shared, areas = sides[0] * sides[1], (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    covers, kept = (shared > iou * (areas[:, :, None] + areas[:, None] - shared)).to(boxes.dtype).triu(1), valid
    for _ in range(_ROUNDS):
        kept = valid & ((kept[:, None].to(boxes.dtype) @ covers)[:, 0] == 0)
    return kept


class Proposals(nn.Module):
    """From the first stage's outputs to the proposals, and the features that are pooled within each."""

    is_opaque = True
    anchors: Tensor

    def __init__(self, model: Any, decoder: AnchorDecoder) -> None:
        super().__init__()
        rpn, pool = model.rpn, model.roi_heads.box_roi_pool
        self.register_buffer("anchors", decoder.anchors, persistent=False)
        self.counts = rpn._pre_nms_top_n["testing"], rpn._post_nms_top_n["testing"]
        self.iou, self.least_score, self.least_side, self.sides = (
            rpn.nms_thresh,
            rpn.score_thresh,
            rpn.min_size,
            decoder.sides,
        )
        self.levels, self.size, self.samples = len(pool.featmap_names), pool.output_size, pool.sampling_ratio
        self.canonical = pool.canonical_scale, pool.canonical_level

    def _pooled(self, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
        numbers = torch.arange(boxes.shape[0], device=boxes.device)[:, None, None].expand(-1, boxes.shape[1], 1)
        regions = torch.cat([numbers.to(boxes.dtype), boxes], 2).flatten(0, 1)
        powers = [(self.sides[1] + x.shape[2] - 1) // x.shape[2] for x in maps[: self.levels]]
        powers = [(int(stride) - 1).bit_length() for stride in powers]
        side = ((regions[:, 3] - regions[:, 1]) * (regions[:, 4] - regions[:, 2])).sqrt()
        level = (self.canonical[1] + (side / self.canonical[0]).log2() + 1e-6).floor().clamp(
            powers[0], powers[-1]
        ) - powers[0]
        parts = (
            roi_align(x, regions, self.size, 2.0**-power, self.samples) for x, power in zip(maps, powers, strict=False)
        )
        pooled = next(parts)
        for index, part in enumerate(parts, 1):
            pooled = torch.where((level == index)[:, None, None, None], part, pooled)
        return pooled  # type: ignore[no-any-return]

    def forward(
        self, maps: Sequence[Tensor], logits: Sequence[Tensor], deltas: Sequence[Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logits = [x.permute(0, 2, 3, 1).flatten(1) for x in logits]
        raw = {
            "objectness": torch.cat(logits, 1),
            "deltas": torch.cat([x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4) for x in deltas], 1),
        }
        boxes = moved(self.anchors, raw["deltas"].detach().float(), (1, 1, 1, 1)).clamp_min(0)
        levels = boxes.minimum(boxes.new_tensor(self.sides)).split([x.shape[1] for x in logits], 1)
        found = []
        for level, own in zip(levels, logits, strict=True):
            scores, order = own.detach().float().sigmoid().topk(min(self.counts[0], own.shape[1]))
            level = level.gather(1, order[..., None].expand(-1, -1, 4))
            valid = ((level[..., 2:] - level[..., :2]).amin(2) >= self.least_side) & (scores >= self.least_score)
            found.append((level, torch.where(_survivors(level, valid, self.iou), scores, -1)))
        boxes, scores = (torch.cat(side, 1) for side in zip(*found, strict=True))
        scores, order = scores.topk(min(self.counts[1], scores.shape[1]))
        boxes = boxes.gather(1, order[..., None].expand(-1, -1, 4))
        return self._pooled(maps, boxes), raw | {"proposals": boxes, "kept": (scores >= 0).to(boxes.dtype)}


class TwoStageDecoder(AnchorDecoder):
    """Each class has a box of its own, so `boxes` is [batch, proposals, classes, 4]."""

    def __init__(self, model: Any, size: Sequence[int], first: int) -> None:
        super().__init__(model, size, first)
        self.proposals, self.weights = Proposals(model, self), model.roi_heads.box_coder.weights

    def run(self, model: Any, images: Tensor) -> dict[str, Any]:
        maps = self.features(model, images)
        found = self.proposals(maps, *model.rpn.head(maps))
        return self(found[1], *model.roi_heads.box_predictor(model.roi_heads.box_head(found[0])))  # type: ignore[no-any-return]

    def forward(self, raw: dict[str, Tensor], logits: Tensor, offsets: Tensor) -> dict[str, Any]:  # type: ignore[override]
        shape = (-1, raw["kept"].shape[1], logits.shape[1])
        logits, offsets = logits.reshape(shape), offsets.reshape(*shape, 4)
        boxes = moved(raw["proposals"][:, :, None], offsets, self.weights)[:, :, self.first :]
        return self.shaped(
            boxes, logits.softmax(2) * raw["kept"][..., None], raw | {"logits": logits, "offsets": offsets}
        )

    def loss(self, model: Any, raw: Any, truths: Sequence[Truth]) -> Tensor:
        """It is the model's own, except that the true boxes are not added to the proposals."""
        targets, rpn, heads = self.targets(truths), model.rpn, model.roi_heads
        anchors = [self.anchors.to(raw["deltas"])] * len(targets)
        labels, matched = rpn.assign_targets_to_anchors(anchors, targets)
        first = rpn.compute_loss(
            raw["objectness"].reshape(-1, 1),
            raw["deltas"].flatten(0, 1),
            labels,
            rpn.box_coder.encode(matched, anchors),
        )
        places, labels = heads.assign_targets_to_proposals(
            list(raw["proposals"]), *([t[key] for t in targets] for key in ("boxes", "labels"))
        )
        labels = [own.masked_fill(kept == 0, -1) for own, kept in zip(labels, raw["kept"], strict=True)]
        chosen = heads.subsample(labels)
        true = [
            t["boxes"][own] if len(t["boxes"]) else boxes
            for t, own, boxes in zip(targets, places, raw["proposals"], strict=True)
        ]

        def picked(rows: Sequence[Tensor]) -> list[Tensor]:
            return [own[indices] for own, indices in zip(rows, chosen, strict=True)]

        offsets = heads.box_coder.encode(picked(true), picked(raw["proposals"]))
        second = fastrcnn_loss(
            torch.cat(picked(raw["logits"])), torch.cat(picked(raw["offsets"])).flatten(1), picked(labels), offsets
        )
        return torch.stack([*first, *second]).nan_to_num(0).sum()
