"""Building a model from its settings, and telling what input it expects."""

import importlib
import re
from collections.abc import Callable
from difflib import get_close_matches
from importlib import resources
from typing import Any

from torch import nn

from paring.config.schema import ModelConfig
from paring.errors import ParingError
from paring.graph.states import assign_state
from paring.models import hugging_face
from paring.models.cifar_resnet import resnet20, resnet56
from paring.models.lenet import lenet
from paring.models.small_cnn import small_cnn
from paring.system.user_code import call_target

Namings = list[list[str]]
"""The names of a pretrained head's outputs, in their order. There is one list for each usual way to name them.

ImageNet's classes, for example, go by WordNet ids and by words.
"""
_IMAGENET_CLASSES = 1000
_USUAL_SIZES = {"custom": 224, "small_cnn": 64}  # pixels; Paring's other own models take CIFAR's 32
_BUILT_IN_MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "small_cnn": small_cnn,
    "resnet20": resnet20,
    "resnet56": resnet56,
}


def _unknown(name: str, library: str, known: list[str]) -> ParingError:
    """Return the error for a name that the library lacks, with the nearest names that it has."""
    close = get_close_matches(name, known, 5) or known[:5]
    return ParingError(f"model.name={name} is not a {library} model; the nearest are {', '.join(close)}")


def _timm_name(settings: ModelConfig) -> str:
    return re.sub(r"^(hf[-_]hub:)?timm/", "", settings.name)


def _timm_config(settings: ModelConfig) -> Any:
    """Return timm's description of the pretrained model, or None. Refuse a name that is not one of its models."""
    try:
        import timm
    except ImportError as error:
        raise ParingError("model=timm needs the timm extra: pip install '.[timm]' in Paring's folder") from error
    name = _timm_name(settings)
    if not timm.is_model(name):
        raise _unknown(name, "timm", timm.list_models())
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise ParingError(f"model.name={name}: {error}") from error


def torchvision_family(name: str) -> str | None:
    """Return the name of the Python module that builds torchvision's model of this name, or None if it has none."""
    from torchvision import models

    return str(models.get_model_builder(name).__module__) if name in models.list_models() else None


def is_segmenter(settings: ModelConfig) -> bool:
    """Return whether this is one of torchvision's segmentation models."""
    return settings.kind == "torchvision" and ".segmentation." in (torchvision_family(settings.name) or "")


def _torchvision_weights(name: str) -> Any:
    """Return the default weights of a classifier or a segmenter, and refuse any other name."""
    from torchvision import models

    family = torchvision_family(name)
    if family is None:
        raise _unknown(name, "torchvision", models.list_models())
    # The classifiers are the models that the top-level module itself offers.
    if name not in models.list_models(module=models) and ".segmentation." not in family:
        raise ParingError(
            f"model.name={name} is one of torchvision's {family.split('.')[2]} models, and this run takes its "
            "classifiers and segmenters only; for others see task=detection and task=custom"
        )
    return models.get_model_weights(name).DEFAULT


def _imagenet_namings() -> Namings:
    """Return ImageNet's classes as WordNet ids, and in words."""
    synsets = resources.files(__package__).joinpath("imagenet_synsets.txt").read_text(encoding="ascii").split()
    return [synsets, _torchvision_weights("resnet18").meta["categories"]]


def _timm_namings(config: Any) -> Namings:
    """Return the namings of a timm model: the labels in its `config`, or else those of its subset of ImageNet."""
    if config is None:
        return []
    if config.label_names:
        return [list(config.label_names)]
    data = importlib.import_module("timm.data")
    subset = data.infer_imagenet_subset(config.to_dict())
    if subset == "imagenet-1k":
        return _imagenet_namings()
    return [list(data.ImageNetInfo(subset).label_names())] if subset else []


def own_namings(settings: ModelConfig) -> Namings:
    """Return the names of the outputs of the model's pretrained head, as one list for each usual way to name them."""
    if settings.kind == "timm":
        return _timm_namings(_timm_config(settings))
    if settings.kind == "torchvision" and not is_segmenter(settings):
        return _imagenet_namings()
    names = hugging_face.label_names(settings)
    if len(names) == _IMAGENET_CLASSES and names[0] == "tench, Tinca tinca":  # ImageNet's first class
        return [*_imagenet_namings(), names]
    return [names] if names else []


def _timm_input(config: Any) -> dict[str, Any]:
    """Return the keywords of `Preprocessing` that a timm model's pretrained `config` states."""
    if config is None:
        return {"size": (224, 224), "channels": 3}
    return {
        "size": tuple(config.input_size[1:]),
        "crop_share": min(config.crop_pct, 1.0),
        "interpolation": config.interpolation,
        "channels": len(config.mean),
        "mean": tuple(config.mean),
        "std": tuple(config.std),
        "crop_mode": config.crop_mode or "center",
    }


def expected_input(settings: ModelConfig) -> dict[str, Any]:
    """Return the model's own preprocessing, as far as it has one, as keywords of `Preprocessing`."""
    if settings.kind == "timm":
        return _timm_input(_timm_config(settings))
    if settings.kind != "torchvision":
        return {"usual_size": _USUAL_SIZES.get(settings.kind, 32)}
    if is_segmenter(settings):
        return {"channels": 3}
    steps = _torchvision_weights(settings.name).transforms()
    side = steps.crop_size[0]
    return {
        "size": (side, side),
        "crop_share": side / steps.resize_size[0],
        "interpolation": steps.interpolation.value,
        "channels": len(steps.mean),
        "mean": tuple(steps.mean),
        "std": tuple(steps.std),
    }


def _torchvision_model(settings: ModelConfig, classes: int, size: int, pretrained: bool) -> nn.Module:
    """Build one of torchvision's models.

    If its pretrained head has another number of outputs than `classes`, the head keeps its random weights.
    """
    from torchvision import models

    name = settings.name
    arguments = dict(settings.args or {})
    weights = _torchvision_weights(name)
    if name.startswith("vit_"):
        arguments.setdefault("image_size", size)
    if is_segmenter(settings):
        arguments.setdefault("weights_backbone", None)
    if name in ("googlenet", "inception_v3"):
        arguments = {
            "aux_logits": False,
            "init_weights": False,
            "transform_input": settings.pretrained,
            **arguments,
        }
    model: nn.Module = models.get_model(name, num_classes=classes or len(weights.meta["categories"]), **arguments)
    if pretrained:
        downloaded = weights.get_state_dict(progress=False, check_hash=True)
        # DenseNet's files have `norm.1` where its modules are named `norm1`.
        state = {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", k): v for k, v in downloaded.items()}
        if name.startswith("vit_"):
            patch = int(name.rpartition("_")[2])
            state = models.vision_transformer.interpolate_embeddings(arguments["image_size"], patch, state)
        model_state = model.state_dict()
        head_keys = [key for key in model_state if key in state and model_state[key].shape != state[key].shape]
        if any(len(model_state[key]) != classes for key in head_keys):
            raise ParingError(f"model.args make {head_keys[0]} differ in shape from the pretrained weights")
        assign_state(model, {key: state[key] for key in model_state if key in state and key not in head_keys})
    return model


def _timm_model(settings: ModelConfig, classes: int, shape: tuple[int, ...], pretrained: bool) -> nn.Module:
    """Build one of timm's models, in the variant that can be exported."""
    config = _timm_config(settings)
    import timm

    arguments = {"num_classes": classes or None, "in_chans": shape[0], "exportable": True, **(settings.args or {})}
    if getattr(config, "fixed_input_size", False):
        arguments.setdefault("img_size", shape[1:])
    model: nn.Module = timm.create_model(_timm_name(settings), pretrained=pretrained, **arguments)
    return model


def build_model(settings: ModelConfig, classes: int, shape: tuple[int, ...], *, download: bool = True) -> nn.Module:
    """Build a model with `classes` outputs, for inputs of `shape`.

    If `classes` is 0, the model keeps the head that it comes with, or has none. Without `download`, its weights are
    random.
    """
    kind = settings.kind
    if kind in _BUILT_IN_MODELS:
        return _BUILT_IN_MODELS[kind](classes, shape[0])
    if kind == "lenet":
        return lenet(classes, shape)
    if kind == "custom":
        offered = {}
        if classes:
            offered["num_classes"] = classes
        if shape and shape[0]:
            offered["in_channels"] = shape[0]
        model = call_target(settings["_target_"], "model._target_", settings.arguments, offered)
        if not isinstance(model, nn.Module):
            raise ParingError(f"model._target_={settings['_target_']} gave a {type(model).__name__}, not a module")
        return model
    pretrained = download and settings.pretrained
    if kind == "hf":
        return hugging_face.build(settings, classes, pretrained=pretrained)
    try:
        if kind == "timm":
            return _timm_model(settings, classes, shape, pretrained)
        return _torchvision_model(settings, classes, shape[-1], pretrained)
    except ParingError:
        raise
    except Exception as error:  # each library has its own errors for a bad argument and a failed download
        hint = " If there is no network, set model.pretrained=false and pass a file as weights=." if pretrained else ""
        raise ParingError(f"cannot build {settings.name}: {type(error).__name__}: {error}.{hint}") from error
