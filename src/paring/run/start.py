"""What a run starts from: a dense baseline, or a finished run with its masks and its own baseline."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import HopelessError, ParingError, ParingWarning
from paring.graph.states import assign_state
from paring.layers.adoption import adopt
from paring.layers.checkpoints import Checkpoint, PackedModel, ParingSection, packed
from paring.layers.compressed import masked_layers
from paring.layers.masks import install_masks, keep_zeros, set_mask
from paring.layers.plain import plain_state
from paring.layers.recipe import recipe_of
from paring.reports.terminal import Bars
from paring.run.baseline import dense_baseline
from paring.run.job import Job, task_settings
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record, differences
from paring.run.stored import compressed_model, model_config, read_stored, unpacked, with_cuts
from paring.run.workload import Source
from paring.tasks.choice import with_targets


def _require_same_job(config: Config, data: Data, section: ParingSection) -> None:
    where = f"start={config['start']}"
    if "run" not in section or not section.get("finished"):
        raise ParingError(f"{where} is not a finished run. Resume it first, or give its weights as weights=")
    earlier = model_config(section["run"]["config"])
    changed = [line for line in differences(earlier, config, ("model.head",)) if line.lstrip().startswith("model")]
    if changed and config["model"]["kind"] != "given":
        raise ParingError(f"{where} is a run of another model:\n" + "\n".join(changed))
    if (section["input"]["classes"], section["input"]["preprocessing"]) != (data.classes, data.preprocessing):
        raise ParingError(f"{where} was trained on other classes, or with other preprocessing")
    if not data.is_as_recorded(section["input"]["fingerprint"], section["run"]["config"]["data"]):
        message = (
            f"{where} had other data, splits or augmentation; if it trained on this test split, scores read too high"
        )
        warnings.warn(message, ParingWarning, stacklevel=1)


def _continued(job: Job, checkpoint: Checkpoint) -> nn.Module:
    """The run's weights as they ship, under its masks. Its folds and grids are made again by this run's methods."""
    config, data, earlier = job.config, job.data, compressed_model(job.build, checkpoint)
    recipe, masks = recipe_of(earlier), masked_layers(earlier)
    model = with_cuts(job.build(False).float(), recipe.get("channels", []))
    assign_state(model, plain_state(earlier))
    layers = adopt(model, next(data.evaluation("val"))[0])
    keep_zeros(model, False)  # the masks tell its zeros from those of rounding
    if config["keep_zeros"] and masks:
        install_masks(
            model, {name: {"pattern": recipe["masks"][name]["pattern"], "straight_through": False} for name in masks}
        )
        for name, layer in masks.items():
            assert layer.mask is not None
            set_mask(layers[name], layer.mask)
    if "quant" in recipe and config["quant"]["kind"] == "none":
        warnings.warn(
            f"start={config['start']} is quantized, but with quant=none the result is float",
            ParingWarning,
            stacklevel=1,
        )
    return model


def starting_point(
    job: Job, before_training: Callable[[nn.Module], None] = lambda model: None
) -> tuple[nn.Module, PackedModel]:
    """Return the model to compress, and the packed dense baseline against which every figure stands."""
    if job.config["start"] is None:
        model = dense_baseline(job, before_training)
        return model, packed(model)
    checkpoint = read_stored(Path(job.config["start"]))
    _require_same_job(job.config, job.data, checkpoint["paring"])
    return _continued(job, checkpoint), checkpoint["paring"]["dense"]


def opened(
    record: Record,
    folder: RunFolder,
    bars: Bars,
    source: Source,
    section: ParingSection | None = None,
    *,
    same_data: bool = True,
) -> Job:
    """Open a run's workload. `section` is the checkpoint's, if the run has started."""
    workload = source(record.config, bars, section["input"] if section else None)
    job = Job(record, folder, bars, workload.data, workload.build, workload.task)
    if section is not None and same_data:
        require_data_of(section, job.data)

    def dense() -> nn.Module:
        entry = (section or {}).get("dense") or starting_point(job)[1]
        return unpacked(job.build, entry).to(job.device)

    return replace(job, data=with_targets(task_settings(job.config, job.data), job.data, dense, job.build))


def require_data_of(section: ParingSection, data: Data) -> None:
    if not data.is_as_recorded(section["input"]["fingerprint"], section["run"]["config"]["data"]):
        raise HopelessError("the images, labels or splits have changed since this run started; start a new one")
