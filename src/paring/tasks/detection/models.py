"""Building a detector with its decoder, which turns the model's raw outputs into boxes and scores."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models import detection

from paring.config.schema import Config, ModelConfig
from paring.errors import ParingError
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.models.builders import build_model as build_custom_model
from paring.system.user_code import import_callable
from paring.tasks.detection.detectors import (
    AnchorDecoder,
    Decoder,
    DetrDecoder,
    UserDecoder,
    as_detector,
    make_up_for_eps,
    yolo_decoder,
)
from paring.tasks.detection.two_stage import TwoStageDecoder

HEAD = "ObjectDetection"  # as in the names of transformers' classes, such as DetrForObjectDetection
_TORCHVISION = (detection.ssd.SSD, detection.RetinaNet, detection.FCOS, detection.FasterRCNN)
# The published weights of these were trained with batch norms whose eps was zero.
_TRAINED_WITHOUT_EPS = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")


def is_torchvision_detector(model: ModelConfig) -> bool:
    return model.kind == "torchvision" and model.name in models.list_models(detection)


def is_detector(model: nn.Module) -> bool:
    """Return whether this is a detector of torchvision, transformers or Ultralytics, whose boxes Paring decodes."""
    return isinstance(model, _TORCHVISION) or type(model).__name__.endswith((f"For{HEAD}", "DetectionModel"))


def detector_classes(model: ModelConfig) -> list[str]:
    """Return the classes that the model's published weights know, without the background."""
    if is_torchvision_detector(model):
        return list(models.get_model_weights(model.name).DEFAULT.meta["categories"][1:])
    return hugging_face.label_names(model, f"For{HEAD}") if model.kind == "hf" else []


def _torchvision(model: ModelConfig, classes: int, pretrained: bool) -> nn.Module:
    """Build one of torchvision's detectors for this number of classes, plus the background.

    If it is `pretrained`, it gets every published tensor whose shape fits. The number of classes may change some
    shapes, and those tensors stay as they were initialised.
    """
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
        initial = built.state_dict()
        # A key that the built model lacks passes this test, and `strict=False` then ignores it.
        fitting = {key: tensor for key, tensor in state.items() if initial.get(key, tensor).shape == tensor.shape}
        built.load_state_dict(fitting, strict=False)
        if model.name in _TRAINED_WITHOUT_EPS:
            for module in built.modules():
                if isinstance(module, nn.BatchNorm2d):
                    make_up_for_eps(module)  # rescales the weight, so that the norm computes what it was trained to
    return built


def decoder_for(model: Any, size: Sequence[int], decode: Any = None, loss: Any = None, *, first: int = 1) -> Decoder:
    """Return the decoder for the model's library, or one that calls the user's `decode` and `loss`.

    `size` is the images' (height, width). `first` is the label that a torchvision detector uses for the data's class 0.
    """
    if decode is not None or not is_detector(model):
        return UserDecoder(size, decode, loss)
    if loss is not None:
        raise ParingError("this detector trains by its library's loss; task.loss applies only with task.decode")
    if isinstance(model, detection.FasterRCNN):
        return TwoStageDecoder(model, size, first)
    if isinstance(model, _TORCHVISION):
        return AnchorDecoder(model, size, first)
    if type(model).__name__.endswith(f"For{HEAD}"):
        return DetrDecoder(model.config)
    return yolo_decoder(model, size)


def build_detector(config: Config, record: InputRecord, pretrained: bool) -> nn.Module:
    """Build the config's model, and give it the form that all detectors share. `record` describes the run's data."""
    settings = config.model
    classes = len(record["classes"])
    size = record["shape"][1:]  # (height, width)
    pretrained = pretrained and settings.pretrained
    if is_torchvision_detector(settings):
        model = _torchvision(settings, classes, pretrained)
    elif settings.kind == "hf":
        model = hugging_face.build(settings, classes, pretrained=pretrained, purpose=HEAD)
    elif settings.kind == "custom":
        model = build_custom_model(settings, classes, tuple(record["shape"]))
    else:
        raise ParingError(
            "task=detection needs a detector, such as model=torchvision model.name=ssdlite320_mobilenet_v3_large, "
            f"not {settings.get('name', settings.kind)}"
        )
    if isinstance(model, _TORCHVISION):
        model.transform.fixed_size = tuple(size[::-1])  # so that it keeps the data's size, given as (width, height)
    functions = {
        key: import_callable(config.task[key], f"task.{key}") for key in ("decode", "loss") if config.task.get(key)
    }
    decoder = decoder_for(model, size, **functions, first=1)  # label 0 is the background
    if isinstance(decoder, DetrDecoder):
        decoder.padded = record["task"].get("padded", False)  # whether the data pads its images to this size
    return as_detector(model, decoder)  # from here on, the model's forward pass ends in the decoder
