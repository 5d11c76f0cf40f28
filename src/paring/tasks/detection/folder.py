"""Loads a folder of annotated images, and prepares them as the config's detector expects."""

from dataclasses import replace
from pathlib import Path

from paring.config.schema import Config
from paring.data.batches import Data
from paring.data.images.preprocessing import Preprocessing
from paring.errors import ParingError, name_some
from paring.layers.checkpoints import InputRecord
from paring.models import hugging_face
from paring.models.image_processors import detector_preprocessing
from paring.system.progress import Progress
from paring.tasks.detection.annotations import read_annotations
from paring.tasks.detection.data import BoxData
from paring.tasks.detection.models import detector_classes, is_torchvision_detector

_USUAL_SIZE = 640  # the side of the model's input in pixels, if neither the model nor the config gives one
_NAMED_SIZES = (300, 320)  # the image sizes that a torchvision detector's name may state, as in ssd300_vgg16


def _preprocessing(config: Config, sample: Path) -> Preprocessing:
    """Return how the model's images are prepared. `sample` is one of the data's images.

    By default they are not normalised, since torchvision's detectors do that themselves.
    """
    model = config.model
    settings = config.data
    side = _USUAL_SIZE
    if is_torchvision_detector(model):
        side = next((size for size in _NAMED_SIZES if str(size) in model.name), side)
    # "squash" stretches an image to the size, without keeping its proportions.
    steps = Preprocessing((side, side), channels=3, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0), crop_mode="squash")
    if model.kind == "hf":
        processor = hugging_face.image_processor(model)
        if processor is not None:
            steps = detector_preprocessing(processor, steps, sample)
    if settings.image_size:
        steps = replace(steps, size=(settings.image_size,) * 2)
    mean = settings.mean or steps.mean or ()
    std = settings.std or steps.std or ()
    # `resolved` fills in what is still missing. The None says that the images have no common size of their own.
    return replace(steps, mean=tuple(mean), std=tuple(std), bit_depth=settings.bit_depth).resolved(None, channels=3)


def load_annotated(config: Config, progress: Progress, started: InputRecord | None) -> Data:
    """Load a folder of images, with their boxes if it has any.

    `started` is what a resumed run recorded about its data when it began. For a new run it is None.

    The classes are those that a resumed run began with, or else those in `data.classes`. Failing both, they are the
    pretrained model's if those cover the data's, and otherwise the data's.
    """
    settings = config.data
    model = config.model
    if settings.kind != "folder":
        raise ParingError("task=detection takes data=folder; pass a loader of your own to paring.compress")
    annotations = read_annotations(Path(settings.root))
    model_classes = detector_classes(model)
    # The names of the classes that have a box, by their case-folded form.
    used = {box.name.casefold(): box.name for boxes in annotations.boxes.values() for box in boxes}
    has_pretrained_head = bool(model_classes) and model.head != "new" and model.pretrained
    keeps_head = has_pretrained_head and used.keys() <= set(map(str.casefold, model_classes))
    # A user's own model counts as trained if it is given weights, or if no epochs are set to train it.
    trained_elsewhere = model.kind == "custom" and (config.weights or not config.baseline.epochs)
    if keeps_head or not annotations.boxes:
        default_classes = model_classes
    elif trained_elsewhere and annotations.declared:
        # The model's outputs have an order already, which is taken to be that of the annotation files' classes.
        default_classes = list(dict.fromkeys(annotations.declared))
    else:
        default_classes = sorted(used.values(), key=str.casefold)
    recorded_classes = started.get("classes") if started else None
    classes = recorded_classes or settings.classes or default_classes
    if lacking := [name for key, name in used.items() if key not in map(str.casefold, classes)]:
        raise ParingError(f"the classes {name_some(classes)} lack {name_some(lacking)}; see data.classes")
    if annotations.boxes and not used:
        raise ParingError(f"the annotations in {settings.root} hold no box")
    if not annotations.splits:
        raise ParingError(f"{settings.root} holds no image")
    if started is None:
        steps = _preprocessing(config, sample=min(annotations.splits))  # the keys of `splits` are the images' paths
    else:
        steps = Preprocessing.described(started["preprocessing"])
    data = BoxData(annotations, classes, steps, settings, progress)
    comes_trained = model.kind == "custom" or model.pretrained
    # The model counts as trained if its head has exactly these classes, or if it comes trained and there are no boxes.
    data.model_is_trained = (keeps_head and classes == model_classes) or (not annotations.boxes and comes_trained)
    return data
