"""Scoring, training and comparing detectors. A model gives candidates, and its file gives what NMS leaves of them."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from paring.data.images.pictures import visible
from paring.errors import NothingScoredError, ParingError
from paring.graph.calls import device_of
from paring.graph.trees import Targets, map_tensors
from paring.records.metrics import Metric
from paring.scoring.measures import Kept
from paring.scoring.scorer import evaluate
from paring.tasks.detection import coco
from paring.tasks.detection.annotated import CROWD
from paring.tasks.detection.data import Truth
from paring.tasks.detection.pictures import Drawn, side_by_side

Found = dict[str, Tensor]
"""One image's `boxes` as shares of its sides, with their `scores` and `labels`."""
_SHOWN, _CONFIDENT = 4, 0.25


def _difference(ours: Found, theirs: Found) -> tuple[float, float, int]:
    """Return how many confident boxes of `theirs` are in `ours`, how far the sets are apart, and how many there are."""
    overlaps = box_iou(theirs["boxes"], ours["boxes"]).nan_to_num(0) * (theirs["labels"][:, None] == ours["labels"])
    gaps = (1 - overlaps) * torch.maximum(theirs["scores"][:, None], ours["scores"]) + overlaps * (
        theirs["scores"][:, None] - ours["scores"]
    ).abs()
    apart = sum(
        float(torch.cat([own, side["scores"][:, None]], 1).amin(1).square().sum())
        for own, side in ((gaps, theirs), (gaps.T, ours))
    )
    sure = theirs["scores"] >= min(_CONFIDENT, float(F.pad(theirs["scores"], (0, 1)).max()))
    return float((overlaps[sure] > 0.5).any(1).sum()), apart, int(sure.sum())


def _learned_from(target: Any, device: torch.device) -> list[Truth]:
    """Return each image's boxes and labels, without the boxes that mark a crowd."""
    truths = map_tensors(lambda _, y: y.to(device), target.value["truths"])
    return [{key: truth[key][truth["kinds"] != CROWD] for key in ("boxes", "labels")} for truth in truths]


@dataclass(frozen=True)
class BoxScorer:
    """A target holds each image's `truths`, and the `dense` model's output where training is to imitate that."""

    classes: Sequence[str]
    metric: Metric
    suppression: Mapping[str, Any]
    """What NMS does, in the file and here. See `targets.onnx.suppression`."""
    criterion: Callable[[Any, Sequence[Truth]], Tensor | None] | None = None
    imitates_evaluation: bool = False
    most_blocks = 10

    def require_fit(self, output: Any) -> None:
        if (width := output["scores"].shape[2]) != len(self.classes):
            raise ParingError(
                f"the detector scores {width} classes, but the data has {len(self.classes)}; see data.classes"
            )

    @staticmethod
    def gist(output: Mapping[str, Any]) -> Tensor:
        """Return for each image and class the sum of its candidates' corners, with their squared scores as weights.

        Rounding may reorder the candidates, or move those that hold no object. Neither changes this, or the detections.
        """
        boxes, weights = output["boxes"], output["scores"].square()
        return torch.einsum("bnc,bnk->bck" if boxes.dim() == 3 else "bnc,bnck->bck", weights, boxes)

    def detections(self, output: Mapping[str, Any]) -> list[Found]:
        """Return each image's boxes after NMS, by falling score."""
        settings, found = self.suppression, []
        for index, (boxes, scores) in enumerate(
            zip(*(output[key].detach().float().cpu() for key in ("boxes", "scores")), strict=True)
        ):
            if "labels" in output:
                boxes, labels = boxes / torch.tensor(settings["size"][::-1]).repeat(2), output["labels"][index]
            else:
                width, (best, classes) = scores.shape[1], scores.max(1)
                flat = best if settings["best_only"] else scores.flatten()
                scores, at = flat.topk(min(settings["candidates"], len(flat)))
                labels = classes[at] if settings["best_only"] else at % width
                boxes = boxes.reshape(-1, 4)[at if settings["best_only"] or boxes.dim() == 3 else at // width]
                kept = batched_nms(boxes, scores, labels, settings["iou"])[: settings["most"]]
                boxes, scores, labels = boxes[kept], scores[kept], labels[kept]
            kept = (scores > settings["least_score"]) & (boxes[:, 2:] > boxes[:, :2]).all(1)
            found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
        return found

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        """Return the scores' divergence, plus the boxes' error over their size where the teacher sees an object."""
        teacher = map_tensors(lambda _, y: y.to(output["scores"].device), teacher)
        if output["boxes"].dim() == 4:  # of two stages, where the teacher's proposals are others
            pairs = ((output["raw"][key].float(), teacher["raw"][key]) for key in ("objectness", "deltas"))
            return torch.stack([(x - y).square().mean() / y.var() for x, y in pairs]).mean()
        ours, theirs = (side["scores"].float().clamp(1e-6, 1 - 1e-6) for side in (output, teacher))
        divergence = theirs * (theirs / ours).log() + (1 - theirs) * ((1 - theirs) / (1 - ours)).log()
        weights, sizes = (
            theirs.amax(2).square(),
            (teacher["boxes"][..., 2:] - teacher["boxes"][..., :2]).repeat(1, 1, 2),
        )
        errors = ((output["boxes"] - teacher["boxes"]).abs() / (sizes + 0.02)).sum(2)
        return (divergence.sum() + (weights * errors).sum()) / (weights.sum() + len(ours))  # type: ignore[no-any-return]

    @contextmanager
    def showing(self, model: Any, target: Any) -> Iterator[None]:
        """Give the true boxes to a model that computes its loss in its forward pass."""
        if "dense" not in target.value:
            model.box_decoder.truths = _learned_from(target, device_of(model))
        try:
            yield
        finally:
            model.box_decoder.truths = None

    def loss(self, output: Any, target: Any) -> Tensor:
        if "dense" in target.value:
            return self.imitation(output, target.value["dense"])
        truths = _learned_from(target, output["scores"].device)
        raw = map_tensors(lambda _, y: y.float() if y.is_floating_point() else y, output["raw"])
        if self.criterion is None or (loss := self.criterion(raw, truths)) is None:
            raise ParingError(
                "this detector has no loss of its own: give task.loss, or its trained weights as weights="
            )
        return loss

    def statistics(self, output: Any, target: Any) -> Any:
        """The loss that is reported is the share of the true boxes that have no match at an IoU of 0.5."""
        images = [*map(coco.matches_of, self.detections(output), target.value["truths"])][: len(target)]
        whole = [entry for image in images for (_, size), entry in image.items() if size == 0]
        true = sum(int((entry["gtIgnore"] == 0).sum()) for entry in whole)
        found = sum(int(((entry["dtMatches"][0] > 0) & ~entry["dtIgnore"][0]).sum()) for entry in whole)
        return Kept(
            torch.tensor([true - found, true, len(images)], dtype=torch.float64), [(image, None) for image in images]
        )

    def scores(self, statistics: Any) -> dict[str, float]:
        missed, true, images = statistics.sums.tolist()
        if true < 0.5:
            raise NothingScoredError("a split has no true box to score by; give it more images")
        found = coco.precisions([image for image, _ in statistics.pairs])[1]
        parts = {"map": found[..., 0], "map50": found[0, :, 0]}
        parts |= {f"map_{name}": found[..., size] for size, name in enumerate(("small", "medium", "large"), 1)}
        scores = {name: float(np.nanmean(part)) for name, part in parts.items() if not np.isnan(part).all()}
        return scores | {"loss": missed / true, "count": images}

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Any]) -> dict[int, float]:
        labels, found = coco.precisions(
            [image for own in map(self.statistics, outputs, targets) for image, _ in own.pairs]
        )
        means = found[: 1 if self.metric.name == "map50" else None, :, 0].mean(0)
        return {label: float(mean) for label, mean in zip(labels, means, strict=True) if not np.isnan(mean)}

    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        """An image agrees by the share of the reference's confident boxes that it has too."""
        each = list(map(_difference, self.detections(output), self.detections(reference)))
        return torch.tensor(
            [sum(same / sure if sure else 1 for same, _, sure in each), sum(apart for _, apart, _ in each), len(each)]
        )

    def _drawn(self, found: Found) -> list[Drawn]:
        rows = zip(*(found[key].tolist() for key in ("boxes", "labels", "scores")), strict=True)
        return [(box, label, f"{self.classes[label]} {score:.2f}") for box, label, score in rows if score >= _CONFIDENT]

    def picture(
        self, images: Iterable[Tensor], targets: Iterable[Any], dense: Iterable[Any], shipped: Iterable[Any]
    ) -> Image.Image:
        batches = zip(images, map(self.detections, dense), map(self.detections, shipped), strict=True)
        each = zip(count(), (sample for batch in batches for sample in zip(*batch, strict=True)))
        worst = heapq.nlargest(_SHOWN, ((_difference(b, a)[1], n, x.clone(), a, b) for n, (x, a, b) in each))
        return side_by_side([(visible(x), self._drawn(a), self._drawn(b)) for _, _, x, a, b in worst])

    def ignored(self, target: Any) -> Any:
        return Targets(target.value, 0)

    def skill(self, outputs: Iterable[Any], targets: Iterable[Any]) -> float:
        """Boxes at random score next to nothing, so even a low mAP shows skill."""
        return float(evaluate(self, outputs, targets)["map50"] ** 0.5)

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Any]) -> tuple[str, list[str]]:
        return "", ["the classes are in another order than in training (data.classes sets it)"]
