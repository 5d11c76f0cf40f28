"""Loading the data that a config names, for the tasks that have no file layouts of their own.

A `LabelForm` is a word for what a sample's label is, such as "class", "mask", "values" or "none".
"""

from typing import Any

from paring.config.schema import Config, DataConfig
from paring.data.batches import Data
from paring.data.loaders import LoaderData, has_loader, set_up, usual_reading
from paring.data.targets import form_of
from paring.layers.checkpoints import InputRecord
from paring.models.heads import own_labels
from paring.plugins.task import LabelForm
from paring.sources.images import form_of_folder, load_images, starts_pretrained
from paring.sources.tables import form_of_table, load_table
from paring.system.progress import Progress
from paring.system.seeding import kept_generators
from paring.system.user_code import call_target


def _data_module(settings: DataConfig) -> Any:
    """Build the user's DataModule, by calling `data._target_` with the config's arguments."""
    return call_target(settings["_target_"], "data._target_", given=settings.arguments, offered={})


def label_form(config: Config) -> LabelForm:
    """Return the form of the labels in a folder, a table or a DataModule."""
    if config.data.kind == "folder":
        return form_of_folder(config)
    if config.data.kind == "table":
        return form_of_table(config)
    with kept_generators():  # `set_up` seeds the random generators, which this look at the data must not change
        module = _data_module(config.data)
        set_up(module)  # calls its `prepare_data` and `setup`
        batch = next(iter(module.test_dataloader()), None) if has_loader(module, "test") else None
    if batch is None:  # loading the data will raise an error that says why
        return "class"
    # `usual_reading` returns the batch's inputs and its labels.
    return form_of(usual_reading(batch)[1], "the DataModule's test_dataloader")


def load_labelled(config: Config, progress: Progress, started: InputRecord | None, labels: LabelForm) -> Data:
    """Load the data, with labels of the given form if it has such labels. `Data.labels` says which form they got.

    `started` describes the input of a run that has already started, whose classes and preprocessing are then kept.
    """
    if config.data.kind == "custom":
        data: Data = LoaderData(_data_module(config.data), progress=progress, labels=labels)
    elif config.data.kind == "table":
        data = load_table(config, started, labels)
    else:
        data = load_images(config, progress, started, labels)
    # `class_counts` has an entry for every split, and `unlabelled` has one for each split without labels.
    if len(data.unlabelled) == len(data.class_counts):
        data.labels = "none"
    elif labels == "none" and starts_pretrained(config):  # the model keeps its own head, whatever the labels say
        data.classes = own_labels(config)
    return data
