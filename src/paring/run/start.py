"""What a run starts from: a dense baseline, or a finished run with its masks and its own baseline."""

import warnings
from pathlib import Path

from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError, ParingWarning
from paring.graph.states import assign_state
from paring.layers.adoption import adopt
from paring.layers.checkpoints import Checkpoint, PackedModel, ParingSection, packed
from paring.layers.compressed import masked_layers
from paring.layers.masks import install_masks, keep_zeros, set_mask
from paring.layers.plain import plain_state
from paring.layers.recipe import recipe_of
from paring.reports.terminal import Bars
from paring.run.assembly import new_model, with_cuts
from paring.run.baseline import dense_baseline
from paring.run.storage.records import differences
from paring.run.stored import compressed_model, model_config, read_stored


def _require_same_job(config: Config, data: Data, section: ParingSection) -> None:
    where = f"start={config['start']}"
    if "run" not in section or not section.get("finished"):
        raise ParingError(f"{where} is not a finished run. Resume it first, or give its weights as weights=")
    earlier = model_config(section["run"]["config"])
    if changed := [line for line in differences(earlier, config, ("model.head",)) if line.lstrip().startswith("model")]:
        raise ParingError(f"{where} is a run of another model:\n" + "\n".join(changed))
    if (section["input"]["classes"], section["input"]["preprocessing"]) != (data.classes, data.preprocessing):
        raise ParingError(f"{where} was trained on other classes, or with other preprocessing")
    if not data.is_as_recorded(section["input"]["fingerprint"], section["run"]["config"]["data"]):
        message = (
            f"{where} had other data, splits or augmentation; if it trained on this test split, scores read too high"
        )
        warnings.warn(message, ParingWarning, stacklevel=1)


def _continued(config: Config, data: Data, checkpoint: Checkpoint) -> nn.Module:
    """The run's weights as they ship, under its masks. Its folds and grids are made again by this run's methods."""
    earlier = compressed_model(config, checkpoint)
    recipe, masks = recipe_of(earlier), masked_layers(earlier)
    model = with_cuts(
        new_model(config, len(data.classes), data.shape, example=data.example), recipe.get("channels", [])
    )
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


def starting_point(config: Config, data: Data, bars: Bars) -> tuple[nn.Module, PackedModel]:
    """The model to compress, and the packed dense baseline against which every figure stands."""
    if config["start"] is None:
        model = dense_baseline(config, data, bars)
        return model, packed(model)
    checkpoint = read_stored(Path(config["start"]))
    _require_same_job(config, data, checkpoint["paring"])
    return _continued(config, data, checkpoint), checkpoint["paring"]["dense"]
