"""Building a model from its settings, and telling what input it expects and which classes it was trained on.

The settings are the config's `model` section. Their `kind` says where the model comes from: "torchvision", "timm", "hf"
for Hugging Face, "custom" for a function of the user's, or the name of a built-in model.
"""

import inspect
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
from paring.system.files import PlainData
from paring.system.user_code import call_target

Namings = list[list[str]]
"""The names of a pretrained head's outputs, in their order. There is one list for each usual way to name them.

ImageNet's classes, for example, go by WordNet ids and by words: [["n01440764", ...], ["tench", ...]].
"""
_IMAGENET_CLASSES = 1000
# For a model without preprocessing of its own, the usual side of an image in pixels. Any other kind gets CIFAR's 32.
_USUAL_SIZES = {"custom": 224, "small_cnn": 64}
# Each builder takes the number of classes and the number of input channels.
_BUILT_IN_MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "small_cnn": small_cnn,
    "resnet20": resnet20,
    "resnet56": resnet56,
}


def _unknown_model_error(name: str, library: str, known: list[str]) -> ParingError:
    """Return the error for a name that the library lacks, with the nearest names that it has."""
    close = get_close_matches(name, known, 5) or known[:5]
    return ParingError(f"model.name={name} is not a {library} model; the nearest are {', '.join(close)}")


def _timm_name(settings: ModelConfig) -> str:
    return re.sub(r"^(hf[-_]hub:)?timm/", "", settings.name)  # "hf-hub:timm/resnet18" becomes "resnet18"


def _timm_config(settings: ModelConfig) -> Any:
    """Return timm's description of the pretrained model, or None. Refuse a name that is not one of its models."""
    try:
        import timm
    except ImportError as error:
        raise ParingError("model=timm needs the timm extra: pip install '.[timm]' in Paring's folder") from error
    name = _timm_name(settings)
    if not timm.is_model(name):
        raise _unknown_model_error(name, "timm", timm.list_models())
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise ParingError(f"model.name={name}: {error}") from error


def _has_backbone(settings: ModelConfig) -> bool:
    """Return whether this is one of torchvision's models that put a head of their own on a classifier's body."""
    if settings.kind != "torchvision":
        return False
    from torchvision import models

    if settings.name not in models.list_models():
        return False
    return "weights_backbone" in inspect.signature(models.get_model_builder(settings.name)).parameters


def _torchvision_weights(settings: ModelConfig) -> Any:
    """Return the default weights of a classifier or a segmenter, and refuse any other name."""
    from torchvision import models

    name = settings.name
    if name not in models.list_models():
        raise _unknown_model_error(name, "torchvision", models.list_models())
    weights = models.get_model_weights(name).DEFAULT
    is_classifier = name in models.list_models(module=models)  # the top-level module has only the classifiers
    # A detector has a backbone too, but it takes a list of images and normalises them by itself.
    takes_normalised_batch = _has_backbone(settings) and hasattr(weights.transforms(), "mean")
    if not (is_classifier or takes_normalised_batch):
        family = models.get_model_builder(name).__module__.split(".")[2]  # as in torchvision.models.FAMILY
        raise ParingError(
            f"model.name={name} is one of torchvision's {family} models, and this run takes its classifiers and "
            "segmenters only; for others see task=detection and task=custom"
        )
    return weights


def _imagenet_namings() -> Namings:
    """Return ImageNet's classes as WordNet ids, and in words."""
    from torchvision.models import ResNet18_Weights

    synsets = resources.files(__package__).joinpath("imagenet_synsets.txt").read_text(encoding="ascii").split()
    # The words are read from the metadata of a model that was trained on ImageNet.
    return [synsets, ResNet18_Weights.DEFAULT.meta["categories"]]


def _timm_namings(config: Any) -> Namings:
    """Return the namings of a timm model: the labels in its `config`, or else those of its subset of ImageNet."""
    if config is None:
        return []
    if config.label_names:
        return [list(config.label_names)]
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset(config.to_dict())
    if subset == "imagenet-1k":
        return _imagenet_namings()
    return [list(ImageNetInfo(subset).label_names())] if subset else []


def own_namings(settings: ModelConfig) -> Namings:
    """Return the names of the outputs of the model's pretrained head, as one list for each usual way to name them."""
    if settings.kind == "timm":
        return _timm_namings(_timm_config(settings))
    if settings.kind == "torchvision" and not _has_backbone(settings):
        return _imagenet_namings()
    names = hugging_face.label_names(settings)  # empty unless this is a Hugging Face model with a trained head
    if len(names) == _IMAGENET_CLASSES and names[0] == "tench, Tinca tinca":  # ImageNet's first class
        return [*_imagenet_namings(), names]
    return [names] if names else []


def expected_input(settings: ModelConfig) -> PlainData:
    """Return the preprocessing that the model was published with, as keywords of `Preprocessing`.

    For a model that has none, the result says only what is known, such as its usual image size.
    """
    if _has_backbone(settings):
        _torchvision_weights(settings)  # which refuses a detector
        return {"channels": 3}
    if settings.kind == "timm":
        published = _timm_config(settings)
        if published is None:
            return {"size": (224, 224), "channels": 3}
        resizing = {
            "size": tuple(published.input_size[1:]),
            "crop_share": min(published.crop_pct, 1.0),
            "interpolation": published.interpolation,
            "crop_mode": published.crop_mode or "center",
        }
    elif settings.kind == "torchvision":
        published = _torchvision_weights(settings).transforms()
        side = published.crop_size[0]
        resizing = {
            "size": (side, side),
            "crop_share": side / published.resize_size[0],
            "interpolation": published.interpolation.value,
        }
    else:
        return {"usual_size": _USUAL_SIZES.get(settings.kind, 32)}
    return resizing | {"channels": len(published.mean), "mean": tuple(published.mean), "std": tuple(published.std)}


def _torchvision_model(settings: ModelConfig, classes: int, size: int, pretrained: bool) -> nn.Module:
    """Build one of torchvision's models. `size` is the side of an image in pixels, which only a ViT needs.

    If its pretrained head has another number of outputs than `classes`, the head keeps its random weights.
    """
    from torchvision import models

    name = settings.name
    weights = _torchvision_weights(settings)
    arguments: PlainData = {}
    if name.startswith("vit_"):
        arguments = {"image_size": size}
    elif _has_backbone(settings):
        arguments = {"weights_backbone": None}  # torchvision would otherwise download weights for the backbone
    elif name in ("googlenet", "inception_v3"):
        # The auxiliary classifiers are left out. The pretrained weights expect `transform_input` to be on.
        arguments = {"aux_logits": False, "init_weights": False, "transform_input": settings.pretrained}
    arguments |= settings.args or {}
    model: nn.Module = models.get_model(name, num_classes=classes or len(weights.meta["categories"]), **arguments)
    if pretrained:
        downloaded = weights.get_state_dict(progress=False, check_hash=True)
        # DenseNet's files have `norm.1` where its modules are named `norm1`.
        state = {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", k): v for k, v in downloaded.items()}
        if name.startswith("vit_"):
            # The position embeddings are resized to fit the image size.
            patch_size = int(name.rpartition("_")[2])  # 16 for vit_b_16
            state = models.vision_transformer.interpolate_embeddings(arguments["image_size"], patch_size, state)
        matching_state = {}  # the tensors whose shapes match the model's
        for key, initial in model.state_dict().items():
            tensor = state.get(key, initial)
            if tensor.shape == initial.shape:
                matching_state[key] = tensor
            elif len(initial) != classes:  # it is no tensor of the head, since those have a row for each class
                raise ParingError(f"model.args make {key} differ in shape from the pretrained weights")
        assign_state(model, matching_state)
    return model


def _timm_model(settings: ModelConfig, classes: int, shape: tuple[int, ...], pretrained: bool) -> nn.Module:
    """Build one of timm's models, in the variant that can be exported."""
    config = _timm_config(settings)  # this comes before the import, since it explains what to do if timm is missing
    import timm

    arguments = {"num_classes": classes or None, "in_chans": shape[0], "exportable": True, **(settings.args or {})}
    if getattr(config, "fixed_input_size", False):
        arguments.setdefault("img_size", shape[1:])
    return timm.create_model(_timm_name(settings), pretrained=pretrained, **arguments)


def build_model(settings: ModelConfig, classes: int, shape: tuple[int, ...], *, download: bool = True) -> nn.Module:
    """Build a model with `classes` outputs, for inputs of `shape`, which for images is (channels, height, width).

    If `classes` is 0, the model keeps the head that it comes with, or has none. Without `download`, its weights are
    random.
    """
    kind = settings.kind
    if kind in _BUILT_IN_MODELS:
        return _BUILT_IN_MODELS[kind](classes, shape[0])
    if kind == "lenet":
        return lenet(classes, shape)
    if kind == "custom":
        offered = {}  # the user's function gets each of these keywords only if it has a parameter of that name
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
