"""Building a detector, with the decoder that suits it."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models import detection

from paring.config.schema import Config, ModelConfig
from paring.errors import ParingError
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.models.builders import build_model as build_plain
from paring.system.user_code import import_callable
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

HEAD = "ObjectDetection"
_ONE_STAGE = (detection.ssd.SSD, detection.RetinaNet, detection.FCOS)


_TRAINED_WITHOUT_EPS = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")


_TORCHVISION = (*_ONE_STAGE, detection.FasterRCNN)


def is_torchvision_detector(model: ModelConfig) -> bool:
    return model.kind == "torchvision" and model.name in models.list_models(detection)


def is_detector(model: nn.Module) -> bool:
    """Return whether this is an object of a library's whose boxes Paring can decode."""
    return isinstance(model, _TORCHVISION) or type(model).__name__.endswith((f"For{HEAD}", "DetectionModel"))


def detector_classes(model: ModelConfig) -> list[str]:
    if is_torchvision_detector(model):
        return list(models.get_model_weights(model.name).DEFAULT.meta["categories"][1:])
    return hugging_face.label_names(model, f"For{HEAD}") if model.kind == "hf" else []


def _torchvision(model: ModelConfig, classes: int, pretrained: bool) -> nn.Module:
    if not model.name.startswith(("ssd", "retinanet", "fcos", "fasterrcnn")):
        raise ParingError(f"{model.name} also gives masks or keypoints, which task=detection does not score")
    built: nn.Module = models.get_model(
        model.name, num_classes=classes + 1, weights_backbone=None, **(model.args or {})
    )
    if pretrained:
        try:
            state = models.get_model_weights(model.name).DEFAULT.get_state_dict(progress=False, check_hash=True)
        except OSError as error:
            raise ParingError(
                f"cannot get the weights of {model.name}: {error}. Set model.pretrained=false, or give weights="
            ) from error
        own = built.state_dict()
        built.load_state_dict({k: t for k, t in state.items() if k not in own or own[k].shape == t.shape}, strict=False)
        if model.name in _TRAINED_WITHOUT_EPS:
            for norm in (module for module in built.modules() if isinstance(module, nn.BatchNorm2d)):
                make_up_for_eps(norm)
    return built


def decoder_for(model: Any, size: Sequence[int], decode: Any = None, loss: Any = None, *, first: int = 1) -> Decoder:
    if decode is None and isinstance(model, _TORCHVISION):
        return (AnchorDecoder if isinstance(model, _ONE_STAGE) else TwoStageDecoder)(model, size, first)
    if decode is None and type(model).__name__.endswith(f"For{HEAD}"):
        decoder = DetrDecoder(model.config.num_labels)
        decoder.best_only = model.config.model_type in ("detr", "yolos", "table-transformer")
        return decoder
    return yolo_decoder(model, size) if decode is None and is_detector(model) else OwnDecoder(size, decode, loss)


def build_detector(config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
    settings, classes, size = config.model, len(record["classes"]), record["shape"][1:]
    if is_torchvision_detector(settings):
        model = _torchvision(settings, classes, pretrained and settings.pretrained)
    elif settings.kind == "hf":
        model = hugging_face.build(settings, classes, pretrained=pretrained and settings.pretrained, purpose=HEAD)
    elif settings.kind == "custom":
        model = build_plain(settings, classes, tuple(record["shape"]))
    else:
        raise ParingError(
            "task=detection needs a detector, such as model=torchvision model.name=ssdlite320_mobilenet_v3_large, "
            f"not {settings.get('name', settings.kind)}"
        )
    if isinstance(model, _TORCHVISION):
        model.transform.fixed_size = tuple(size[::-1])
    functions = (
        config.task.get(key) and import_callable(config.task[key], f"task.{key}") for key in ("decode", "loss")
    )
    decoder = decoder_for(model, size, *functions)
    if isinstance(decoder, DetrDecoder):
        decoder.padded = record["task"].get("padded", False)
    return as_detector(model, decoder)
