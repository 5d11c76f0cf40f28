"""The detection task: recognising a detector, preparing its data, and checking its boxes against its own library's.

Each detector gets a `box_decoder`, which turns its raw output into candidate boxes with class scores. Non-maximum
suppression (NMS) reduces those to a `Found` for each image: its `boxes`, with their `scores` and `labels`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.errors import ParingError
from paring.graph.calls import call, evaluating, placed
from paring.graph.inputs import Batch
from paring.graph.trees import Targets
from paring.inference.file import Prediction, ShippedFile
from paring.models import hugging_face
from paring.scoring.scorer import Scorer
from paring.sources.objects import Objects
from paring.system.progress import Progress
from paring.tasks.detection.annotated import PLAIN
from paring.tasks.detection.annotations import has_boxes
from paring.tasks.detection.batches import take_boxes
from paring.tasks.detection.data import Found
from paring.tasks.detection.detectors import UserDecoder
from paring.tasks.detection.folder import load_annotated
from paring.tasks.detection.models import HEAD, build_detector, is_detector, is_torchvision_detector
from paring.tasks.detection.pictures import drawn_answer
from paring.tasks.detection.scorer import BoxScorer
from paring.tasks.detection.standalone import answer
from paring.tasks.imitation.targets import DenseOutputs
from paring.tasks.task import Builder, DenseLoader, TaskHandler

_COMPARED_IMAGES = 2  # the number of images on which Paring's boxes are checked against the model's own library
_LEAST_CHECKED_SCORE = 0.1  # the library's best box is checked only if it scores at least this
_TOLERANCE = 0.01  # how far that box's score, and its corners as shares of the sides, may be from Paring's
_MOST_CANDIDATES = 1000  # the most candidates that NMS is given for an image
_MOST_BOXES = 100  # the most boxes that NMS leaves for an image


def _detections(data: Data, output: Any) -> list[Found]:
    """Return each image's boxes after NMS. The scorer is made only for that, so its metric does not matter."""
    return BoxScorer(data.classes, "map", data.task["suppression"]).detections(output)


def _has_best_box(ours: Found, theirs: Found, candidate_boxes: Tensor, candidate_scores: Tensor) -> bool:
    """Return whether Paring finds the best of the library's boxes for an image, `theirs`.

    That box must be among the image's candidates, and one of the boxes that NMS keeps, `ours`, must have its score. It
    need not be that very box, since NMS may keep any of many that score alike, as they do in an untrained model. The
    result is true as well if the box scores too low to count.
    """
    boxes = theirs["boxes"].cpu().clamp(0, 1)
    # A box with no area inside the image gets a score of zero.
    scores = theirs["scores"].cpu() * (boxes[:, 2:] > boxes[:, :2]).all(1)
    if not len(scores) or scores.max() < _LEAST_CHECKED_SCORE:
        return True
    best = int(scores.argmax())
    label = int(theirs["labels"][best])
    if label not in range(candidate_scores.shape[1]):
        return False
    if candidate_boxes.dim() == 3:  # each class has a box of its own
        candidate_boxes = candidate_boxes[:, label]
    same_score = (candidate_scores[:, label].cpu() - scores[best]).abs() < _TOLERANCE
    same_box = (candidate_boxes.cpu().clamp(0, 1) - boxes[best]).abs().amax(1) < _TOLERANCE
    keeps_that_score = ((ours["scores"] - scores[best]).abs() < _TOLERANCE).any()
    return bool((same_score & same_box).any() and keeps_that_score)


def _as_truth(found: Found, threshold: float) -> Found:
    """Return the boxes that score at least `threshold`, in the form that true boxes have.

    Their kind is `PLAIN`, which means that none is marked as a crowd or as difficult.
    """
    is_sure = found["scores"] >= threshold
    labels = found["labels"][is_sure]
    return {"boxes": found["boxes"][is_sure], "labels": labels, "kinds": torch.full_like(labels, PLAIN)}


class _WithDenseBoxes(DenseOutputs):
    """Data whose targets also hold the dense model's output, which training imitates.

    If the data has no labels, `threshold` is set to a score. The dense model's boxes that score at least that much
    then count as the true boxes.
    """

    threshold: float | None = None
    has_classes = True

    def target_for(self, output: Any, batch: Batch) -> Targets:
        """Return a batch's target: its true boxes under `truths`, and the dense model's `output` under `dense`."""
        truths = batch[1].value["truths"]  # a batch is (images, targets)
        if self.threshold is not None:
            pairs = zip(truths, _detections(self, output), strict=True)
            truths = [truth | _as_truth(found, self.threshold) for truth, found in pairs]
        needed = {"boxes": output["boxes"], "scores": output["scores"]}
        if output["boxes"].dim() == 4:  # this marks a detector of two stages, which imitates its first stage's output
            needed["raw"] = output["raw"]
        return Targets({"truths": truths, "dense": needed}, len(batch[1]))

    def threshold_for(self, wanted: float) -> float:
        """Return the `wanted` threshold, or the median of the images' best scores if that is lower."""
        # Boxes come by falling score, so `[:1]` is an image's best score, or nothing if it has no box.
        # `sample` gives the inputs of some training batches, each with the dense model's output.
        best = torch.cat([found["scores"][:1] for _, output in self.sample() for found in _detections(self, output)])
        if not len(best):
            raise ParingError("the dense model finds no box in these images, so there is nothing to compare with")
        return min(wanted, float(best.median()))


class DetectionHandler(TaskHandler):
    script = (answer,)  # the functions that are copied into a run's predict.py
    reads_own_files = True  # so `paring eval` loads the data as the run did
    load = staticmethod(load_annotated)
    build_model = staticmethod(build_detector)

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        return BoxScorer(
            classes,
            settings.metric,
            settings.suppression,  # this and the next two are set by `complete`
            settings.criterion,
            imitates_evaluation=bool(settings.distils),
        )

    def recognises(self, config: Config) -> bool:
        """Return whether `task=auto` means this task, as it does for a detector. Refuse boxes for any other model."""
        if is_torchvision_detector(config.model) or hugging_face.has_architecture(config.model, f"For{HEAD}"):
            return True
        if config.data.kind == "folder" and has_boxes(Path(config.data.root)):
            raise ParingError(
                f"{config.data.root} holds boxes, so it needs a detector, such as model=torchvision "
                "model.name=ssdlite320_mobilenet_v3_large; for your own, see task=detection, or set task=classification"
            )
        return False

    def recognises_objects(self, objects: Objects) -> bool:
        # `paring.compress` asks each task this in turn, to choose the task for what it is passed.
        return objects.decode is not None or is_detector(objects.model)

    def take(self, objects: Objects, config: Config, progress: Progress) -> Data:
        # `paring.compress` calls this in place of `load`, with the model and the data that it is passed.
        return take_boxes(objects, config.data, progress)

    def complete(self, settings: PluginConfig, data: Data, dense: DenseLoader, build: Builder) -> Data:
        """Store the model's settings for NMS in `data.task`, and its own loss in `data.live`. Return the data.

        Both later become part of the `settings` that `scorer` gets. `task` is for plain values, which the exported file
        carries, and `live` is for Python objects, which cannot be stored.

        If the data has no labels or the model has no loss, training distils from the dense model, so the data also gets
        that model's outputs. Data that names no classes gets numbers as their names.

        A run calls this when it has loaded its data, before it compresses.
        """
        model: Any = build(pretrained=False)  # the weights do not matter here
        decoder = model.box_decoder
        if not data.classes:
            with evaluating(model):
                count = call(model, data.example)["scores"].shape[2]
            data.classes = list(map(str, range(count)))
            data.class_counts = {split: [0] * count for split in data.class_counts}
        suppression = {
            "iou": decoder.iou if settings.iou is None else settings.iou,
            "size": list(data.shape[1:]),
            "least_score": decoder.least_score,
            "best_only": decoder.best_only,  # whether a candidate counts only for its best class
            "candidates": _MOST_CANDIDATES,
            "most": _MOST_BOXES,
        }
        # A `UserDecoder` holds the user's own functions, as (decode, loss).
        has_no_loss = isinstance(decoder, UserDecoder) and decoder.functions[1] is None
        distils = bool(settings.unlabelled) or has_no_loss
        data.task = {**data.task, "suppression": suppression, "distils": distils}
        data.live = {"criterion": None if has_no_loss else partial(decoder.loss, model)}
        if not distils:
            return data
        imitated = _WithDenseBoxes(data, dense())  # `dense()` loads the trained dense model
        if settings.unlabelled:
            # `task.truth` is the score from which a box of the dense model counts as true.
            imitated.threshold = imitated.threshold_for(settings.get("truth", 0.5))
        return imitated

    def require_same_as_library(self, config: Config, data: Data, dense: Any) -> None:
        """Refuse a detector if the best box that its own library finds in an image is not among Paring's boxes.

        A run calls this in its checks before the compression.
        """
        images = data.typical[:_COMPARED_IMAGES]  # `typical` is a batch of the data's inputs
        with evaluating(dense):
            # `placed` moves the images to the model's device, and returns them as the arguments of a call.
            theirs = dense.box_decoder.library_detections(dense, placed(dense, images).args[0])
            output = call(dense, images)
        if not all(map(_has_best_box, _detections(data, output), theirs, output["boxes"], output["scores"])):
            raise ParingError(
                f"{type(dense).__name__} finds other boxes in its own library than Paring decodes from its outputs. "
                "Give a function that decodes them, as task.decode or `decode`"
            )

    def picture_of(self, file: ShippedFile, answer: Prediction) -> Callable[[], Image.Image] | None:
        # `paring predict` calls this for each answer, and saves the picture if it is given `--out`.
        return partial(drawn_answer, answer, file.classes)

    def phrase(self, answer: Prediction) -> str:
        # `paring predict` prints these words after each input's name.
        return ", ".join(f"{box['label']} ({box['score']:.0%}) at {box['box']}" for box in answer["boxes"]) or "no box"
