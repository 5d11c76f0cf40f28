"""Giving every detector one form: from a batch of images to candidate boxes with their class scores, before NMS.

`as_detector` swaps the model's class in place, so that its parameters keep their names. The model then returns a dict
of `boxes` [batch, candidates, 4] as shares of the image's sides, `scores` [batch, candidates, classes], and the `raw`
output that its loss needs. The model's original forward pass stays available as `own_forward`.

`Truths` has a dict of the true `boxes` and `labels` for each image. A `Found` is one image's detections after
non-maximum suppression (NMS): its `boxes`, `scores` and `labels`.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_convert, box_iou

from paring.errors import ParingError
from paring.graph.calls import evaluating
from paring.graph.trees import NamedTensors, tensor_list
from paring.system.user_code import UserFunction
from paring.tasks.detection.data import Found, Truths

Candidates = dict[str, Any]
"""A detector's output for a batch, in the form above."""
_MOST_GROWTH = math.log(1000 / 16)  # the most that a box's log size may exceed its anchor's, as in torchvision
# Padding has the mean colour. Rounded to bytes and then normalised, that colour is at most this far from zero.
_BLANK = 0.01


class Decoder(nn.Module):
    """Turns a model's raw output into boxes and scores. A trace does not enter it, so all of it stays float.

    Each library's subclass also defines `loss(model, raw, truths)`, which returns the model's own loss.
    """

    is_opaque = True  # which keeps a trace out
    iou = 0.5
    """The overlap from which NMS removes a box."""
    least_score = 0.001
    """The score below which NMS drops a box."""
    best_only = False
    """Whether a candidate counts for its best class alone."""
    first = 0
    """The label that the model itself uses for the data's class 0. It is 1 if the model's label 0 is left out."""
    sides: list[int]
    """[width, height, width, height] of the image that the model sees. Dividing a box in pixels by it gives shares."""
    truths: Truths | None = None
    """The true boxes of the batch that is being run, during training."""

    def run(self, model: Any, images: Tensor) -> Candidates:
        """Run the model on the images, and decode its output. This is the detector's forward pass."""
        return self(model.own_forward(images))  # type: ignore[no-any-return]

    def targets(self, truths: Truths) -> list[NamedTensors]:
        """Return the true boxes as the model's own loss takes them: in pixels, and with its own labels."""
        return [
            {"boxes": truth["boxes"] * truth["boxes"].new_tensor(self.sides), "labels": truth["labels"] + self.first}
            for truth in truths
        ]

    def library_detections(self, model: Any, images: Tensor) -> list[Found]:
        """Return the boxes that the model's own library finds in each image, or nothing if the library cannot say."""
        return []


class UserDecoder(Decoder):
    """Calls a user's `decode` and `loss` functions, which work in the pixels of the model's input.

    `size` is that input's (height, width), here and in the other decoders.
    """

    def __init__(self, size: Sequence[int], decode: UserFunction | None, loss: UserFunction | None) -> None:
        super().__init__()
        self.sides = [size[1], size[0]] * 2
        self.functions = decode, loss  # in a tuple, a function that is an nn.Module does not become a submodule

    def forward(self, raw: Any) -> Candidates:
        """Decode the raw output with the user's function, if any, and refuse a result that is not boxes and scores."""
        decode, _ = self.functions
        decoded = raw if decode is None else decode(raw)
        if isinstance(decoded, dict):
            tensors = [decoded[key] for key in ("boxes", "scores") if key in decoded]
        else:
            tensors = tensor_list(decoded)
        if len(tensors) == 2:
            boxes, scores = tensors
            if boxes.shape[2:] == (4,) and scores.shape[:-1] == boxes.shape[:2]:
                return {"boxes": (boxes / boxes.new_tensor(self.sides)).clamp(0, 1), "scores": scores, "raw": raw}
        raise ParingError(
            "a detector of your own needs task.decode: a function from its output to boxes of "
            "[batch, candidates, 4], as left, top, right and bottom in pixels, and scores of "
            "[batch, candidates, classes], with no NMS. "
            f"It gives {[tuple(tensor.shape) for tensor in tensor_list(decoded)]}"
        )

    def loss(self, model: Any, raw: Any, truths: Truths) -> Tensor:
        _, loss = self.functions
        assert loss is not None
        return loss(raw, self.targets(truths))  # type: ignore[no-any-return]


def _yolo_boxes(raw: Any) -> tuple[Tensor, Tensor]:
    """Return the boxes' corners and the class scores, from the output of a detector of Ultralytics.

    That output is [batch, 4 + classes, candidates], where the first four values are a box's centre and size.
    """
    return box_convert(raw[:, :4].mT, "cxcywh", "xyxy"), raw[:, 4:].mT


class _MeanDistance(nn.Module):
    """Gives the distance to each side of a box, as the mean of a distribution over distances (Li et al., 2020).

    Ultralytics computes this mean with a conv of fixed weights. This module replaces that conv, which Paring would
    otherwise compress like any other layer.
    """

    is_opaque = True  # which keeps a trace out, so that this stays float

    def forward(self, logits: Tensor) -> Tensor:
        probabilities = torch.unflatten(logits, 1, (4, -1)).softmax(2)  # [batch, 4 sides, distances, candidates]
        return (probabilities * torch.arange(probabilities.shape[2], device=probabilities.device)[:, None]).sum(2)


class YoloDecoder(UserDecoder):
    """Decodes a detector of Ultralytics."""

    iou = 0.7  # Ultralytics' default
    best_only = True

    def run(self, model: Any, images: Tensor) -> Candidates:
        head = model.model[-1]
        training = head.training
        head.training = False  # the head decodes its boxes only in evaluation mode
        try:
            # The decoded boxes and scores are the first item of its output.
            return self(model.own_forward(images)[0])  # type: ignore[no-any-return]
        finally:
            head.training = training


def _pixel_mask(images: Tensor) -> Tensor:
    """Return [batch, height, width], which is 1 in each image and 0 in the blank padding below and to its right."""
    is_filled = images.abs().amax(1) > _BLANK  # [batch, height, width]
    rows, columns = (torch.arange(size, device=images.device) for size in is_filled.shape[1:])
    # Multiplying by the indices zeroes those of the blank rows or columns, so the maximum is the last filled one.
    last_row = (is_filled.any(2) * rows).amax(1, keepdim=True)
    last_column = (is_filled.any(1) * columns).amax(1, keepdim=True)
    return ((rows <= last_row)[:, :, None] & (columns <= last_column)[:, None]).long()


class DetrDecoder(Decoder):
    """Decodes a detector of transformers. Each query is one object, so no box is suppressed.

    In training the model gets the true boxes and computes its own loss. That includes the losses of its inner layers,
    and those of the noisy copies of the true boxes from which RT-DETR and D-FINE learn.
    """

    iou = 1.0
    padded = False
    """Whether the images are padded. If so, a model that takes a `pixel_mask` is given one."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.classes = config.num_labels
        # These architectures have a softmax over the classes, and their library keeps only each query's best class.
        self.best_only = config.model_type in ("detr", "yolos", "table-transformer")

    def _library_output(self, model: Any, images: Tensor, **more: Any) -> Any:
        if self.padded and "pixel_mask" in inspect.signature(model.own_forward).parameters:
            more["pixel_mask"] = _pixel_mask(images)
        return model.own_forward(pixel_values=images, **more)

    def run(self, model: Any, images: Tensor) -> Candidates:
        """Run the model and decode its output. If the true boxes are set, the raw output also has the model's loss."""
        labels_keyword = {}
        if self.truths is not None:
            labels_keyword["labels"] = [
                {"class_labels": truth["labels"], "boxes": box_convert(truth["boxes"], "xyxy", "cxcywh")}
                for truth in self.truths
            ]
        output = self._library_output(model, images, **labels_keyword)
        raw = {"logits": output.logits, "boxes": output.pred_boxes}
        if model.training and hasattr(model.config, "num_queries"):
            # In training, a model may have extra queries, which are dropped here. If they are for denoising, the real
            # queries are the last ones. Otherwise they are further groups of queries, and the real ones come first.
            count = model.config.num_queries
            real = slice(-count, None) if getattr(output, "denoising_meta_values", None) else slice(count)
            raw = {key: values[:, real] for key, values in raw.items()}
        if labels_keyword:
            raw["loss"] = output.loss
        return self(raw)  # type: ignore[no-any-return]

    def forward(self, raw: NamedTensors) -> Candidates:
        logits = raw["logits"]
        # If there is one more output than there are classes, it stands for "no object", and all share a softmax.
        scores = logits.softmax(2)[..., :-1] if logits.shape[2] > self.classes else logits.sigmoid()
        return {"boxes": box_convert(raw["boxes"], "cxcywh", "xyxy").clamp(0, 1), "scores": scores, "raw": raw}

    def loss(self, model: Any, raw: NamedTensors, truths: Truths) -> Tensor:
        return raw["loss"]

    def library_detections(self, model: Any, images: Tensor) -> list[Found]:
        from transformers import IMAGE_PROCESSOR_MAPPING

        processor_classes = IMAGE_PROCESSOR_MAPPING.get(type(model.config), None)
        if not processor_classes:
            return []
        # There is a class for each implementation of the processor. Build the first one that is available.
        processor = next(candidate for candidate in processor_classes.values() if candidate)()
        return list(processor.post_process_object_detection(self._library_output(model, images), threshold=0))


def apply_deltas(anchors: Tensor, deltas: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the `anchors` after shifting and resizing them by `deltas`, R-CNN's offsets of centre and log size.

    A box is (left, top, right, bottom). The four deltas are each divided by their entry in `weights` first.
    """
    sizes = anchors[..., 2:] - anchors[..., :2]
    deltas = deltas / deltas.new_tensor(weights)
    centres = anchors[..., :2] + (0.5 + deltas[..., :2]) * sizes
    halves = 0.5 * deltas[..., 2:].clamp(max=_MOST_GROWTH).exp() * sizes
    return torch.cat([centres - halves, centres + halves], -1)


class Prepared(nn.Module):
    """Normalises, resizes and pads images from 0 to 1, as a torchvision detector's own transform does."""

    is_opaque = True  # which keeps a trace out

    def __init__(self, transform: Any, size: Sequence[int]) -> None:
        super().__init__()
        with evaluating(transform):
            # The transform is run once on a blank image, to learn the sizes that it gives.
            images, _ = transform([torch.zeros(3, *size)])
        # An image's (height, width) as it is given, after resizing, and after padding.
        self.input_size = tuple(size)
        self.size = tuple(images.image_sizes[0])
        self.padded = tuple(images.tensors.shape[2:])
        self.mean = list(transform.image_mean)
        self.std = list(transform.image_std)

    def forward(self, x: Tensor) -> Tensor:
        x = (x - x.new_tensor(self.mean)[:, None, None]) / x.new_tensor(self.std)[:, None, None]
        if self.size != self.input_size:
            x = F.interpolate(x, self.size, mode="bilinear")
        if self.size != self.padded:
            x = F.pad(x, (0, self.padded[1] - self.size[1], 0, self.padded[0] - self.size[0]))
        return x


class AnchorDecoder(Decoder):
    """Decodes torchvision's SSD, RetinaNet and FCOS, whose label 0 is the background.

    With `first` = 1 the background is left out, so that the model's label 1 is class 0. With `first` = 0 the classes
    keep the model's numbers, and class 0 always scores zero.
    """

    anchors: Tensor

    def __init__(self, model: Any, size: Sequence[int], first: int) -> None:
        super().__init__()
        self.prepared = Prepared(model.transform, size)
        self.first = first
        # Faster R-CNN (see `TwoStageDecoder`) keeps its anchors in its first stage, `rpn`, and its thresholds in its
        # last, `roi_heads`. The other detectors have all of those on the model itself.
        first_stage = getattr(model, "rpn", model)
        last_stage = getattr(model, "roi_heads", model)
        images = torch.zeros(1, 3, *size)
        with evaluating(model):
            maps = self.features(model, images)
            anchors = first_stage.anchor_generator(ImageList(self.prepared(images), [self.prepared.size]), maps)[0]
        self.register_buffer("anchors", anchors, persistent=False)
        self.cells = [x.shape[2:].numel() for x in maps]  # the number of positions in each feature map
        self.sides = list(self.prepared.size[::-1] * 2)  # from (height, width) to [width, height, width, height]
        self.weights: Any = getattr(first_stage.box_coder, "weights", None)  # the offsets' scales; FCOS has none
        self.shares_softmax = isinstance(model, detection.ssd.SSD)  # the others have a sigmoid for each class
        self.iou = last_stage.nms_thresh
        self.least_score = last_stage.score_thresh

    def features(self, model: Any, images: Tensor) -> list[Tensor]:
        """Return the backbone's feature maps."""
        maps = model.backbone(self.prepared(images))
        return list(maps.values()) if isinstance(maps, dict) else [maps]

    def run(self, model: Any, images: Tensor) -> Candidates:
        return self(model.head(self.features(model, images)))  # type: ignore[no-any-return]

    def as_candidates(self, boxes: Tensor, scores: Tensor, raw: Any) -> Candidates:
        """Return the detector's output, from boxes in pixels and scores that start with the background's."""
        # The background's score is dropped, or else replaced by zero, as the class's docstring says.
        scores = scores[..., 1:] if self.first else F.pad(scores[..., 1:], (1, 0))
        return {"boxes": (boxes / boxes.new_tensor(self.sides)).clamp(0, 1), "scores": scores, "raw": raw}

    def forward(self, raw: NamedTensors) -> Candidates:
        logits = raw["cls_logits"]
        deltas = raw["bbox_regression"]
        if self.weights is None:  # FCOS gives the distances from a cell's centre to the sides, and its centredness
            sizes = self.anchors[:, 2:] - self.anchors[:, :2]
            centres = (self.anchors[:, 2:] + self.anchors[:, :2]) / 2
            boxes = torch.cat([centres - deltas[..., :2] * sizes, centres + deltas[..., 2:] * sizes], 2)
            # The score is the geometric mean of the two. The 1e-12 keeps the root's gradient finite.
            scores = (logits.sigmoid() * raw["bbox_ctrness"].sigmoid() + 1e-12).sqrt()
        else:
            boxes = apply_deltas(self.anchors, deltas, self.weights)
            scores = logits.softmax(2) if self.shares_softmax else logits.sigmoid()
        return self.as_candidates(boxes, scores, dict(raw))

    def library_detections(self, model: Any, images: Tensor) -> list[Found]:
        sides = images.new_tensor(self.prepared.input_size[::-1] * 2)
        answers = []
        for found in model.own_forward(list(images)):
            objects = {key: values[found["labels"] > 0] for key, values in found.items()}  # without the background
            answers.append(objects | {"boxes": objects["boxes"] / sides, "labels": objects["labels"] - self.first})
        return answers

    def loss(self, model: Any, raw: Any, truths: Truths) -> Tensor:
        """Return the sum of the model's own losses. Its `compute_loss` takes other arguments in each architecture."""
        targets = self.targets(truths)
        anchors = self.anchors.to(raw["cls_logits"])
        arguments = [targets, raw, [anchors] * len(targets)]
        if self.weights is None:  # FCOS
            arguments.append(self.cells)
        elif self.shares_softmax:  # SSD's loss also takes the true box that each anchor is matched with
            unmatched = torch.full_like(anchors[:, 0], -1, dtype=torch.long)  # -1 marks an anchor with no match
            true_boxes = [target["boxes"] for target in targets]
            arguments.append(
                [model.proposal_matcher(box_iou(boxes, anchors)) if len(boxes) else unmatched for boxes in true_boxes]
            )
        return torch.stack(list(model.compute_loss(*arguments).values())).sum()


@cache
def _detector_type(model_class: type) -> type:
    """Return a subclass whose forward pass is its decoder's `run`. The original one becomes `own_forward`."""

    def forward(self: Any, x: Tensor) -> Candidates:
        return self.box_decoder.run(self, x)  # type: ignore[no-any-return]

    def steps(self: Any) -> Iterator[nn.Module]:  # the children of an nn.Sequential, without the decoder
        return (step for name, step in self._modules.items() if name != "box_decoder")

    members = {"forward": forward, "own_forward": model_class.forward, "__module__": __name__}  # type: ignore[attr-defined]
    # An nn.Sequential runs all its children, so the decoder must be hidden from it or would be its last step.
    if issubclass(model_class, nn.Sequential):
        members |= {"__iter__": steps, "__len__": lambda self: len(list(steps(self)))}
    return type(model_class.__name__, (model_class,), members)


@torch.no_grad()
def make_up_for_eps(norm: nn.BatchNorm2d) -> None:
    """Rescale the weight of a batch norm that was trained with an eps of zero, but now has a nonzero eps.

    The norm then computes the same as it did before. It cannot keep an eps of zero, since training needs a nonzero one.
    """
    variance = norm.get_buffer("running_var").double()
    # A channel whose variance is zero would get an infinite factor, so it keeps its weight.
    norm.weight.mul_(((variance + norm.eps) / variance).sqrt().nan_to_num(nan=1, posinf=1).to(norm.weight))


def _unfreeze_norms(model: nn.Module) -> None:
    """Make each frozen batch norm an ordinary one, which can be folded and cut."""
    for name, frozen in list(model.named_modules()):
        if type(frozen).__name__.endswith("FrozenBatchNorm2d"):
            eps = getattr(frozen, "eps", None)
            norm = nn.BatchNorm2d(len(frozen.get_buffer("weight")), eps or 1e-5)  # or PyTorch's default
            norm.load_state_dict(frozen.state_dict(), strict=False)  # a frozen norm lacks `num_batches_tracked`
            if eps == 0:
                make_up_for_eps(norm)
            model.set_submodule(name, norm)


def as_detector(model: nn.Module, decoder: Decoder) -> nn.Module:
    """Make the model a detector in place, and return it."""
    _unfreeze_norms(model)
    model.__class__ = _detector_type(cast(type, type(model)))
    model.add_module("box_decoder", decoder)
    return model


def yolo_decoder(model: Any, size: Sequence[int]) -> Decoder:
    """Prepare the head of a model of Ultralytics for tracing and compression, and return its decoder."""
    head = model.model[-1]
    if type(head).__name__ != "Detect" or getattr(head, "end2end", False):
        raise ParingError(
            "of Ultralytics' models, Paring takes the detectors that end in NMS, such as YOLOv8 and YOLO11"
        )
    # A dynamic head computes its anchors for every batch. Any other would compare each batch's shape with the last
    # batch's, to decide whether to reuse them.
    head.dynamic = True
    if head.reg_max > 1:  # the head gives a distribution over distances for each side
        head.dfl = _MeanDistance()
    return YoloDecoder(size, decode=_yolo_boxes, loss=None)
