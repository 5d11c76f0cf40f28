"""Writing the final weights for plain PyTorch."""

import json
from pathlib import Path

import safetensors.torch
from torch import nn

from paring.layers.adoption import uncompiled
from paring.layers.checkpoints import FORMAT
from paring.layers.compressed import masked_layers
from paring.layers.plain import plain_state
from paring.layers.recipe import only_rounded, recipe_of
from paring.system.files import write_bytes


def export_safetensors(model: nn.Module, path: str | Path) -> None:
    """Write a state dict for the uncompressed class, with zeros and rounding baked in.

    The file's metadata gets a note, which lists the channels that were removed from the model.
    """
    model = uncompiled(model)
    # `FORMAT` is the version of Paring's files. The recipe is the model's record of how it has been compressed.
    note = {"format": FORMAT, "channels": recipe_of(model).get("channels", [])}
    # Note which zeros come from rounding, so that a model that starts from this file does not take them as pruned.
    if "quant" in recipe_of(model) and not masked_layers(model):
        note["zeros"] = "rounded"  # in every layer
    elif rounded := only_rounded(recipe_of(model)):
        note["rounded"] = rounded  # only in the layers of these names, which are quantized and have no mask
    write_bytes(Path(path), safetensors.torch.save(plain_state(model), {"paring": json.dumps(note)}))
