"""Writing a folder that sentence-transformers loads."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch

from paring.config.schema import ModelConfig
from paring.data.tables.tokens import save_tokenizer
from paring.errors import ParingError
from paring.graph.trees import NamedTensors
from paring.system.files import write_bytes, write_json
from paring.system.manifest import Manifest
from paring.tasks.embedding.models import (
    ENCODER_SETTINGS,
    MODEL_SETTINGS,
    MODULES,
    Embedder,
    file_of_model,
    settings_in,
)

FOLDER = "sentence-transformers"


def save_folder(model: ModelConfig, dense: Embedder, state: NamedTensors, tokenizer: Any, folder: Path) -> None:
    """Write a sentence-transformers folder: a copy of the original's settings files, with the weights in `state`.

    `model` is the config's section that names the original, and `dense` is that model before compression.
    """
    settings_files = [MODULES, ENCODER_SETTINGS, MODEL_SETTINGS]
    # `modules.json` lists the modules with their folders. The encoder's path is empty, and its config is written last.
    settings_files += [f"{module['path']}/config.json" for module in settings_in(model, MODULES) if module["path"]]
    files = {}
    for name in settings_files:
        if path := file_of_model(model, name):
            files[name] = path.read_bytes()
    # For each prefix of the keys in `state`, the subfolder in which sentence-transformers keeps those weights.
    # `dense.after` holds the modules that follow the pooling.
    subfolders = {"encoder.": "", **{f"after.{name}.": f"{name}/" for name in dense.after}}
    for prefix, subfolder in subfolders.items():
        weights = {
            # The linear layer of a Dense module is called "0" here, and "linear" in sentence-transformers.
            re.sub(r"^0\.", "linear.", key.removeprefix(prefix)): tensor
            for key, tensor in state.items()
            if key.startswith(prefix)
        }
        if weights:
            files[f"{subfolder}model.safetensors"] = safetensors.torch.save(weights, {"format": "pt"})
    for name, content in files.items():
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise ParingError(f"the modules.json of {model.name} names a folder outside its own")
        # Claiming a name raises an error if a file of the user's has it, so that no such file is overwritten.
        Manifest((folder / name).parent).claim([Path(name).name])
        write_bytes(folder / name, content)
    encoder: Any = dense.encoder
    Manifest(folder).claim(["config.json"])
    write_json(folder / "config.json", json.loads(encoder.config.to_json_string()))
    save_tokenizer(tokenizer, folder)
