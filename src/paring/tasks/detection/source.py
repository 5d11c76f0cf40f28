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

from paring.data.batches import Data
from paring.data.images.preprocessing import Preprocessing
from paring.errors import ParingError, name_some
from paring.graph.calls import call, evaluating
from paring.models import hugging_face
from paring.models.builders import build_model as build_plain
from paring.progress import Progress
from paring.tasks.detection import task
from paring.tasks.detection.annotations import read_annotations
from paring.tasks.detection.data import BoxData
from paring.tasks.detection.detectors import AnchorDecoder, Decoder, DetrDecoder, OwnDecoder, as_detector, yolo_decoder
from paring.tasks.detection.two_stage import TwoStageDecoder
from paring.tasks.fidelity.targets import DenseOutputs
from paring.trees import Targets
from paring.user_code import import_callable

_HEAD, _USUAL_SIZE = "ObjectDetection", 640
_ONE_STAGE = (detection.ssd.SSD, detection.RetinaNet, detection.FCOS)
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


def _preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    """torchvision's detectors normalise their images themselves."""
    model, settings, mean, std, size = config["model"], config["data"], [0.0] * 3, [1.0] * 3, _USUAL_SIZE
    if _is_named(model):
        size = next((side for side in (300, 320) if str(side) in model["name"]), size)
    elif model["kind"] == "hf" and (processor := hugging_face.image_processor(model, any_head=True)) is not None:
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (mean, std)
        size = processor.size.get("height") or min(processor.size.get("shortest_edge") or size, size)
    wanted = Preprocessing(
        (settings["image_size"] or size,) * 2, 3, crop_mode="squash", bit_depth=settings["bit_depth"]
    )
    return replace(wanted, mean=tuple(settings["mean"] or mean), std=tuple(settings["std"] or std)).resolved(None, 3)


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
    steps = _preprocessing(config) if started is None else Preprocessing.described(started["preprocessing"])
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
    return as_detector(model, decoder_for(model, size, *functions))


def read_batch(batch: Any, size: Sequence[int] | None) -> tuple[Tensor, Any]:
    """Read a caller's batch of images, or of images and a dict of `boxes` in pixels and `labels` for each.

    Images of another size than `size` are stretched to it.
    """
    if isinstance(batch, Mapping):
        batch = (
            next((batch[key] for key in ("pixel_values", "img", "images", "image") if key in batch), None),
            batch.get("labels"),
        )
    images, given = batch, None
    if isinstance(batch, list | tuple) and not (isinstance(batch[0], Tensor) and batch[0].dim() == 3):
        images, given = batch[0], batch[1] if len(batch) > 1 else None
    if images is None or not all(isinstance(x, Tensor) and x.dim() == 3 for x in images):
        raise ParingError("a detector's batch must hold images as [channels, height, width]; see `inputs` and `labels`")
    size, sides = size or images[0].shape[1:], [torch.tensor(x.shape[:0:-1]) for x in images]
    floats = (x[None] / 255 if x.dtype == torch.uint8 else x[None].float() for x in images)
    pixels = torch.cat(
        [x if x.shape[2:] == tuple(size) else F.interpolate(x, size, mode="bilinear", antialias=True) for x in floats]
    )
    if not (
        isinstance(given, list | tuple)
        and all(isinstance(one, Mapping) and {"boxes", "labels"} <= one.keys() for one in given)
    ):
        return pixels, {"truths": [{"size": side} for side in sides]}
    truths = [
        {"boxes": one["boxes"].reshape(-1, 4) / side.repeat(2), "labels": one["labels"].long(), "size": side}
        | {"kinds": torch.as_tensor(one.get("iscrowd", 0 * one["labels"])).long()}
        for one, side in zip(given, sides, strict=True)
    ]
    return pixels, {"truths": truths}


class _WithDenseBoxes(DenseOutputs):
    """Training imitates the dense model. With a `floor`, its boxes from that score on are the truth too."""

    floor: float | None = None

    @property
    def has_classes(self) -> bool:
        return True

    def target_for(self, output: Any, given: Any) -> Targets:
        truths = given.value["truths"]
        if self.floor is not None:
            found = task.build({**self.task, "metric": "map"}, self.classes, 0).detections(output)
            sure = [{key: own[key][own["scores"] >= self.floor] for key in ("boxes", "labels")} for own in found]
            truths = [truth | own | {"kinds": 0 * own["labels"]} for truth, own in zip(truths, sure, strict=True)]
        needed = {key: output[key] for key in ("boxes", "scores", *(["raw"] if output["boxes"].dim() == 4 else []))}
        return Targets({"truths": truths, "dense": needed}, len(given))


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
