"""Loading the images that a config names: a built-in data set, a folder of classes, or images beside masks or targets.

A `LabelForm` is a word for what a sample's label is, such as "class", "mask", "values" or "none". An argument `started`
is what a resumed run has recorded of its input, and None for a new run. `steps` are the steps of preprocessing.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from paring.config.schema import Config, DataConfig
from paring.data.batches import Data, ImageData
from paring.data.feeding import reading_threads
from paring.data.images.builtin import FASHION_MINI, read_builtin
from paring.data.images.collection import Collection
from paring.data.images.decoding import decode
from paring.data.images.folder_images import read_folder
from paring.data.images.folders import Listing, images_in, list_folder
from paring.data.images.preprocessing import Preprocessing
from paring.data.pairs.image_pairs import PairData
from paring.data.pairs.pair_folders import has_masks
from paring.data.splits import shares_in
from paring.errors import ParingError
from paring.layers.checkpoints import InputRecord
from paring.models.builders import expected_input
from paring.models.heads import own_classes
from paring.models.image_processors import preprocessing_of, require_same_as
from paring.plugins.task import LabelForm
from paring.system.progress import Progress
from paring.system.user_code import instantiate


def _real_image(settings: DataConfig) -> Image.Image:
    """Return the first readable image of the config's folder, or else a photograph from Paring's built-in data."""
    if settings.kind == "folder":
        for path in images_in(settings.root)[:10]:  # give up after ten
            with suppress(Exception):  # the folder's own check names a damaged file
                return decode(path)
    with np.load(FASHION_MINI) as stored:
        return Image.fromarray(stored["test_images"][0])


def _models_own_preprocessing(config: Config) -> Preprocessing:
    """Return the preprocessing that the model comes with.

    For a Hugging Face model, check on a real image that it gives the same result as the model's image processor.
    """
    if config.model.kind != "hf":
        return Preprocessing(**expected_input(config.model))
    steps, processor = preprocessing_of(config.model)
    if processor is not None:
        require_same_as(processor, steps, _real_image(config.data))
    elif config.model.pretrained and not (config.data.mean and config.data.std):
        raise ParingError(
            f"{config.model.name} has no image processor to say how its images are scaled. Save one there, "
            "or set data.mean and data.std"
        )
    return steps


def _preprocessing(config: Config, started: InputRecord | None) -> Preprocessing:
    """Return the model's own preprocessing, with the config's changes.

    If the run has begun earlier, `started` is the record of its input, and it keeps the preprocessing that it had.
    """
    settings = config.data
    if started is not None and "center_crop" in started["preprocessing"]:  # only the steps for images have this key
        recorded = Preprocessing.described(started["preprocessing"])
        # The record has None for the full 16 bits. Left as None, the depth would be detected from the files again.
        return replace(recorded, bit_depth=recorded.bit_depth or 16) if settings.kind == "folder" else recorded
    steps = replace(_models_own_preprocessing(config), bit_depth=settings.bit_depth)
    if settings.image_size is not None:
        steps = replace(steps, size=(settings.image_size,) * 2)  # a square
    if settings.channels not in (None, steps.channels):
        # The model's own mean, std and channel order do not fit another number of channels.
        steps = replace(steps, channels=settings.channels, mean=None, std=None, bgr=False)
    if settings.mean:
        steps = replace(steps, mean=tuple(settings.mean))
    if settings.std:
        steps = replace(steps, std=tuple(settings.std))
    return steps


def starts_pretrained(config: Config) -> bool:
    """Return whether the model starts from its pretrained weights."""
    return bool(config.model.pretrained) and config.weights is None


def try_list_folder(config: Config) -> Listing | None:
    """List a folder of classes, or of images without labels.

    Return None if it is neither. Loading the data then raises an error that says why.
    """
    try:
        return list_folder(
            Path(config.data.root),
            config.data.classes,
            Path(config.cache_dir),
            # `known` returns the classes, given the folders' names. Images without labels are listed only if there
            # are some classes, so add two names that no folder can have.
            known=lambda folders: [*folders, "/", "//"],
        )
    except ParingError:
        return None


def form_of_folder(config: Config) -> LabelForm:
    """Return the form of the labels that a folder of images has."""
    if has_masks(Path(config.data.root)):
        return "mask"
    listing = try_list_folder(config)
    # An image without a label has a negative one in the listing.
    return "none" if listing and max(listing.labels, default=0) < 0 else "class"


def _read_class_folders(
    config: Config, steps: Preprocessing, progress: Progress, started: InputRecord | None, labels: LabelForm
) -> Collection:
    """Read a folder of classes.

    If every folder is named after a class of the `started` run, or else of the pretrained model, the data gets all of
    that run's or model's classes in their order, even those that have no folder.
    """
    settings = config.data

    def known_classes(folders: Sequence[str]) -> list[str] | None:
        """Return the classes for subfolders of these names, or None if no run or model knows them."""
        if started is not None:
            return started["classes"] if set(folders) <= set(started.get("classes") or ()) else None
        if classes := own_classes(config, folders):  # those of the model's pretrained head
            return classes
        # Without class folders the images have no labels. That suits a model that can be built without the classes.
        needs_no_classes = not folders and (config.model.kind in ("custom", "hf") or starts_pretrained(config))
        return [] if needs_no_classes else None

    # A model with other weights than its pretrained ones may need labels to train its baseline, whatever the task.
    ignores_labels = labels == "none" and starts_pretrained(config)
    return read_folder(
        Path(settings.root),
        steps,
        cache=Path(config.cache_dir),
        progress=progress,
        known=known_classes,
        workers=reading_threads(settings.workers),
        labelled=not ignores_labels,
        **settings.picked("memory_mb", "skip_unreadable", "classes"),
    )


def _is_read_as_pairs(settings: DataConfig, labels: LabelForm) -> bool:
    """Return whether each image of the folder is paired with a mask or, for the form "values", with a target image."""
    if labels in ("mask", "values"):
        return True
    if labels in ("class", "none"):
        return False
    return has_masks(Path(settings.root))  # another form, such as "any", gets masks if the folder has them


def load_images(config: Config, progress: Progress, started: InputRecord | None, labels: LabelForm) -> Data:
    """Load the images, with labels of the given form if the data has any such."""
    settings = config.data
    steps = _preprocessing(config, started)
    if settings.kind != "folder":
        collection = read_builtin(
            settings.kind,
            Path(settings.root or "."),
            steps,
            download=settings.download,
            memory_mb=settings.memory_mb,
        )
    elif _is_read_as_pairs(settings, labels):
        return PairData(settings, steps, progress, masks=labels != "values")
    else:
        collection = _read_class_folders(config, steps, progress, started, labels)
    # Pixels from 0 to 1 have no mean above 1, and their standard deviation is far below 10.
    if any(value > 1 for value in settings.mean or ()) or any(value > 10 for value in settings.std or ()):
        collection.notes.append("data.mean and data.std apply to pixels from 0 to 1, but look made for 0 to 255.")
    collection.complete_splits(**shares_in(settings))  # sets images aside for a missing validation or test split
    specs = settings.transforms or []
    transforms = instantiate(list(specs.values()) if isinstance(specs, dict) else specs, "data.transforms")
    if not all(map(callable, transforms)):
        raise ParingError("each of data.transforms needs a _target_ that gives a transform")
    return ImageData(collection, transforms=transforms, **settings.picked("batch_size", "pad", "flip", "workers"))
