"""A folder of annotated images, prepared for the config's detector."""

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

_USUAL_SIZE = 640
_NAMED_SIZES = (300, 320)  # that the name of a torchvision detector may state, as in ssd300_vgg16


def _preprocessing(config: Config, sample: Path) -> Preprocessing:
    """Return how the model's images are prepared. torchvision's detectors normalise them themselves."""
    model, settings = config.model, config.data
    steps = Preprocessing((_USUAL_SIZE,) * 2, 3, (0.0,) * 3, (1.0,) * 3, crop_mode="squash")
    if is_torchvision_detector(model):
        side = next((side for side in _NAMED_SIZES if str(side) in model.name), _USUAL_SIZE)
        steps = replace(steps, size=(side, side))
    elif model.kind == "hf":
        processor = hugging_face.image_processor(model, any_head=True)
        if processor is not None:
            steps = detector_preprocessing(processor, steps, sample)
    if settings.image_size:
        steps = replace(steps, size=(settings.image_size,) * 2)
    mean = settings.mean or steps.mean or ()
    std = settings.std or steps.std or ()
    return replace(steps, mean=tuple(mean), std=tuple(std), bit_depth=settings.bit_depth).resolved(None, 3)


def load_annotated(config: Config, progress: Progress, started: InputRecord | None) -> Data:
    """Load the folder. The classes are the listed ones, or the model's if they cover the data's, or else the data's."""
    settings, model = config.data, config.model
    if settings.kind != "folder":
        raise ParingError("task=detection takes data=folder; pass a loader of your own to paring.compress")
    found = read_annotations(Path(settings.root))
    own = detector_classes(model)
    used = {box.name.casefold(): box.name for boxes in found.boxes.values() for box in boxes}
    has_head = bool(own) and model.head != "new" and model.pretrained
    keeps_head = has_head and used.keys() <= set(map(str.casefold, own))
    trained_elsewhere = model.kind == "custom" and (config.weights or not config.baseline.epochs)
    if keeps_head or not found.boxes:
        usual = own
    elif trained_elsewhere and found.declared:
        usual = list(dict.fromkeys(found.declared))
    else:
        usual = sorted(used.values(), key=str.casefold)
    classes = (started and started.get("classes")) or settings.classes or usual
    if lacking := [name for key, name in used.items() if key not in map(str.casefold, classes)]:
        raise ParingError(f"the classes {name_some(classes)} lack {name_some(lacking)}; see data.classes")
    if found.boxes and not used:
        raise ParingError(f"the annotations in {settings.root} hold no box")
    if not found.splits:
        raise ParingError(f"{settings.root} holds no image")
    if started is None:
        steps = _preprocessing(config, min(found.splits))
    else:
        steps = Preprocessing.described(started["preprocessing"])
    data = BoxData(found, classes, steps, settings, progress)
    comes_trained = model.kind == "custom" or model.pretrained
    data.model_is_trained = (keeps_head and classes == own) or (not found.boxes and comes_trained)
    return data
