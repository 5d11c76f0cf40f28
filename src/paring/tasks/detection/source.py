"""Building a detector, and its data from a folder or from a caller's batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection
from torchvision.ops import box_convert

from paring.data.batches import Batch, Data
from paring.data.images.preprocessing import Preprocessing
from paring.errors import ParingError, name_some
from paring.graph.calls import call, evaluating, placed
from paring.graph.trees import Targets, tensors_in
from paring.models import hugging_face
from paring.models.builders import build_model as build_plain
from paring.models.image_processors import detector_preprocessing
from paring.system.progress import Progress
from paring.system.user_code import import_callable
from paring.tasks.detection import task
from paring.tasks.detection.annotations import read_annotations
from paring.tasks.detection.data import BoxData
from paring.tasks.detection.detectors import (
    AnchorDecoder,
    Decoder,
    DetrDecoder,
    OwnDecoder,
    as_detector,
    make_up_for_eps,
    yolo_decoder,
)
from paring.tasks.detection.two_stage import TwoStageDecoder
from paring.tasks.imitation.targets import DenseOutputs

_HEAD, _USUAL_SIZE = "ObjectDetection", 640
_COMPARED = 2  # images, on which the model's own library is asked too
_SURE = 0.1  # the score from which a box must be the same in both
_SAME = 0.01  # the most that its score, and its corners as shares of the sides, may differ
_TARGET_FORM = (
    "a detector's labels must be a list with a dict for each image: its `boxes` as corners in pixels, and their "
    "`labels`. To compare with the dense model's boxes instead, add labels=lambda batch: None"
)
_ONE_STAGE = (detection.ssd.SSD, detection.RetinaNet, detection.FCOS)
_TRAINED_WITHOUT_EPS = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
_TORCHVISION = (*_ONE_STAGE, detection.FasterRCNN)


def _is_named(model: Mapping[str, Any]) -> bool:
    return model["kind"] == "torchvision" and model["name"] in models.list_models(detection)


def claims(config: Mapping[str, Any]) -> bool:
    return _is_named(config["model"]) or hugging_face.is_for(config["model"], f"For{_HEAD}")


def is_detector(model: nn.Module) -> bool:
    """Return whether this is an object of a library's whose boxes Paring can decode."""
    return isinstance(model, _TORCHVISION) or type(model).__name__.endswith((f"For{_HEAD}", "DetectionModel"))


def _own_classes(model: Mapping[str, Any]) -> list[str]:
    if _is_named(model):
        return list(models.get_model_weights(model["name"]).DEFAULT.meta["categories"][1:])
    return hugging_face.label_names(model, f"For{_HEAD}") if model["kind"] == "hf" else []


def _preprocessing(config: Mapping[str, Any], sample: Path) -> Preprocessing:
    """Return how the model's images are prepared. torchvision's detectors normalise them themselves."""
    model, settings = config["model"], config["data"]
    steps = Preprocessing((_USUAL_SIZE,) * 2, 3, (0.0,) * 3, (1.0,) * 3, crop_mode="squash")
    if _is_named(model):
        steps = replace(steps, size=(next((n for n in (300, 320) if str(n) in model["name"]), _USUAL_SIZE),) * 2)
    elif model["kind"] == "hf" and (processor := hugging_face.image_processor(model, any_head=True)) is not None:
        steps = detector_preprocessing(processor, steps, sample)
    if settings["image_size"]:
        steps = replace(steps, size=(settings["image_size"],) * 2)
    mean, std = settings["mean"] or steps.mean or (), settings["std"] or steps.std or ()
    return replace(steps, mean=tuple(mean), std=tuple(std), bit_depth=settings["bit_depth"]).resolved(None, 3)


def load_data(config: Mapping[str, Any], progress: Progress, started: Mapping[str, Any] | None) -> Data:
    """The classes are the listed ones, or the model's if they cover the data's, or else the data's."""
    settings, model = config["data"], config["model"]
    if settings["kind"] != "folder":
        raise ParingError("task=detection takes data=folder; pass a loader of your own to paring.compress")
    found, own = read_annotations(Path(settings["root"])), _own_classes(model)
    used = {box.name.casefold(): box.name for boxes in found.boxes.values() for box in boxes}
    keeps = bool(own) and model["head"] != "new" and model["pretrained"] and used.keys() <= set(map(str.casefold, own))
    trained_elsewhere = model["kind"] == "custom" and (config["weights"] or not config["baseline"]["epochs"])
    theirs = (
        list(dict.fromkeys(found.declared))
        if trained_elsewhere and found.declared
        else sorted(used.values(), key=str.casefold)
    )
    classes = (started or {}).get("classes") or settings["classes"] or (own if keeps or not found.boxes else theirs)
    if lacking := [name for key, name in used.items() if key not in map(str.casefold, classes)]:
        raise ParingError(f"the classes {name_some(classes)} lack {name_some(lacking)}; see data.classes")
    if found.boxes and not used:
        raise ParingError(f"the annotations in {settings['root']} hold no box")
    if not found.splits:
        raise ParingError(f"{settings['root']} holds no image")
    if started is None:
        steps = _preprocessing(config, min(found.splits))
    else:
        steps = Preprocessing.described(started["preprocessing"])
    data = BoxData(found, classes, steps, settings, progress)
    data.model_is_trained = (keeps and classes == own) or (
        not found.boxes and (model["kind"] == "custom" or model["pretrained"])
    )
    return data


def _torchvision(model: Mapping[str, Any], classes: int, pretrained: bool) -> nn.Module:
    if not model["name"].startswith(("ssd", "retinanet", "fcos", "fasterrcnn")):
        raise ParingError(f"{model['name']} also gives masks or keypoints, which task=detection does not score")
    built: nn.Module = models.get_model(
        model["name"], num_classes=classes + 1, weights_backbone=None, **(model["args"] or {})
    )
    if pretrained:
        try:
            state = models.get_model_weights(model["name"]).DEFAULT.get_state_dict(progress=False, check_hash=True)
        except OSError as error:
            raise ParingError(
                f"cannot get the weights of {model['name']}: {error}. Set model.pretrained=false, or give weights="
            ) from error
        own = built.state_dict()
        built.load_state_dict({k: t for k, t in state.items() if k not in own or own[k].shape == t.shape}, strict=False)
        if model["name"] in _TRAINED_WITHOUT_EPS:
            for norm in (module for module in built.modules() if isinstance(module, nn.BatchNorm2d)):
                make_up_for_eps(norm)
    return built


def decoder_for(model: Any, size: Sequence[int], decode: Any = None, loss: Any = None, *, first: int = 1) -> Decoder:
    if decode is None and isinstance(model, _TORCHVISION):
        return (AnchorDecoder if isinstance(model, _ONE_STAGE) else TwoStageDecoder)(model, size, first)
    if decode is None and type(model).__name__.endswith(f"For{_HEAD}"):
        decoder = DetrDecoder(model.config.num_labels)
        decoder.best_only = model.config.model_type in ("detr", "yolos", "table-transformer")
        return decoder
    return yolo_decoder(model, size) if decode is None and is_detector(model) else OwnDecoder(size, decode, loss)


def build_model(config: Mapping[str, Any], record: Mapping[str, Any], pretrained: bool) -> nn.Module:
    settings, classes, size = config["model"], len(record["classes"]), record["shape"][1:]
    if _is_named(settings):
        model = _torchvision(settings, classes, pretrained and settings["pretrained"])
    elif settings["kind"] == "hf":
        model = hugging_face.build(settings, classes, pretrained=pretrained and settings["pretrained"], purpose=_HEAD)
    elif settings["kind"] == "custom":
        model = build_plain(settings, classes, tuple(record["shape"]))
    else:
        raise ParingError(
            "task=detection needs a detector, such as model=torchvision model.name=ssdlite320_mobilenet_v3_large, "
            f"not {settings.get('name', settings['kind'])}"
        )
    if isinstance(model, _TORCHVISION):
        model.transform.fixed_size = tuple(size[::-1])
    functions = (
        config["task"].get(key) and import_callable(config["task"][key], f"task.{key}") for key in ("decode", "loss")
    )
    decoder = decoder_for(model, size, *functions)
    if isinstance(decoder, DetrDecoder):
        decoder.padded = record["task"].get("padded", False)
    return as_detector(model, decoder)


def require_same_answers(config: Mapping[str, Any], data: Data, model: Any) -> None:
    """Refuse a detector whose best box in some image is not the one that its own library finds."""
    images = data.typical[:_COMPARED]
    with evaluating(model):
        theirs = model.box_decoder.own_answers(model, placed(model, images).args[0])
        ours = task.build({**data.task, "metric": "map"}, data.classes, 0).detections(call(model, images))
    for own, wanted in zip(ours, theirs or (), strict=False):
        boxes = wanted["boxes"].cpu().clamp(0, 1)
        scores = wanted["scores"].cpu() * (boxes[:, 2:] > boxes[:, :2]).all(1)
        if not len(scores) or scores.max() < _SURE:
            continue
        best = int(scores.argmax())
        same_score = (own["scores"] - scores[best]).abs() < _SAME
        same_box = (own["boxes"] - boxes[best]).abs().amax(1) < _SAME
        if not (same_score & same_box & (own["labels"] == int(wanted["labels"][best]))).any():
            raise ParingError(
                f"{type(model).__name__} finds other boxes in its own library than Paring decodes from its outputs. "
                "Give a function that decodes them, as task.decode or `decode`"
            )


def parts_of(batch: Any) -> tuple[Any, Any]:
    """Return the images of a caller's batch, and its targets if it has any."""
    if isinstance(batch, Mapping):
        images = next((batch[key] for key in ("pixel_values", "img", "images", "image") if key in batch), None)
        return images, next((batch[key] for key in ("labels", "targets", "target", "bboxes") if key in batch), None)
    if isinstance(batch, list | tuple) and not (isinstance(batch[0], Tensor) and batch[0].dim() == 3):
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None


def read_batch(images: Any, given: Any, size: Sequence[int] | None) -> tuple[Tensor, Any]:
    """Read a caller's images, and the dict of `boxes` in pixels and `labels` that may be `given` for each.

    Images of another size than `size` are stretched to it.
    """
    if images is None or not all(isinstance(x, Tensor) and x.dim() == 3 for x in images):
        raise ParingError("a detector's batch must hold images as [channels, height, width]; see `inputs` and `labels`")
    size, sides = size or images[0].shape[1:], [torch.tensor(x.shape[:0:-1]) for x in images]
    floats = (x[None] / 255 if x.dtype == torch.uint8 else x[None].float() for x in images)
    pixels = torch.cat(
        [x if x.shape[2:] == tuple(size) else F.interpolate(x, size, mode="bilinear", antialias=True) for x in floats]
    )
    if not tensors_in(given) and not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
        return pixels, {"truths": [{"size": side} for side in sides]}
    if not (isinstance(given, list | tuple) and all(isinstance(one, Mapping) for one in given)):
        raise ParingError(_TARGET_FORM)
    return pixels, {"truths": [_truth_of(one, side) for one, side in zip(given, sides, strict=True)]}


def _truth_of(target: Mapping[str, Any], size: Tensor) -> dict[str, Tensor]:
    """Read one image's target. One without `boxes` is that of an image with no object, as torchvision's COCO has it."""
    if "boxes" not in target and target.keys() & {"bbox", "bboxes", "annotation", "annotations", "objects"}:
        raise ParingError(_TARGET_FORM)
    boxes = torch.as_tensor(target.get("boxes", ())).reshape(-1, 4).float()
    if "class_labels" in target:  # as transformers' processors write them: centres and sizes, as shares
        boxes, labels = box_convert(boxes, "cxcywh", "xyxy"), target["class_labels"]
    else:
        boxes, labels = boxes / size.repeat(2), target.get("labels", ())
    labels = torch.as_tensor(labels).long().flatten()
    if len(labels) != len(boxes):
        raise ParingError(_TARGET_FORM)
    kinds = torch.as_tensor(target.get("iscrowd", 0 * labels)).long()
    return {"boxes": boxes, "labels": labels, "size": size, "kinds": kinds}


class _WithDenseBoxes(DenseOutputs):
    """Training imitates the dense model. With a `floor`, its boxes from that score on are the truth too."""

    floor: float | None = None

    @property
    def has_classes(self) -> bool:
        return True

    def target_for(self, output: Any, batch: Batch) -> Targets:
        truths = batch[1].value["truths"]
        if self.floor is not None:
            found = task.build({**self.task, "metric": "map"}, self.classes, 0).detections(output)
            sure = [{key: own[key][own["scores"] >= self.floor] for key in ("boxes", "labels")} for own in found]
            truths = [truth | own | {"kinds": 0 * own["labels"]} for truth, own in zip(truths, sure, strict=True)]
        needed = {key: output[key] for key in ("boxes", "scores", *(["raw"] if output["boxes"].dim() == 4 else []))}
        return Targets({"truths": truths, "dense": needed}, len(batch[1]))


def completed(
    settings: Mapping[str, Any], data: Data, dense: Callable[[], nn.Module], build: Callable[[bool], nn.Module]
) -> Data:
    """Give the task the model's own loss and NMS, and the data the dense model's outputs where they are needed."""
    model: Any = build(False)
    with evaluating(model):
        decoder, width = model.box_decoder, call(model, data.example)["scores"].shape[2]
    if not data.classes:
        data.classes, data.class_counts = (
            list(map(str, range(width))),
            {split: [0] * width for split in data.class_counts},
        )
    suppression = {"iou": decoder.iou if settings.get("iou") is None else settings["iou"], "size": list(data.shape[1:])}
    suppression |= {"least_score": decoder.least_score, "best_only": decoder.best_only, "candidates": 1000, "most": 100}
    distils = bool(settings.get("unlabelled")) or (isinstance(decoder, OwnDecoder) and decoder.functions[1] is None)
    data.task = {**data.task, "suppression": suppression, "criterion": partial(decoder.loss, model), "distils": distils}
    if not distils:
        return data
    wrapped = _WithDenseBoxes(data, dense())
    if settings.get("unlabelled"):  # a model that is seldom so sure gets a floor that half of the images reach
        own = task.build({**data.task, "metric": "map"}, data.classes, 0)
        best = [found["scores"][:1] for _, output in wrapped.sample() for found in own.detections(output)]
        if not len(scores := torch.cat(best)):
            raise ParingError("the dense model finds no box in these images, so there is nothing to compare with")
        wrapped.floor = min(settings.get("truth", 0.5), float(scores.median()))
    return wrapped
