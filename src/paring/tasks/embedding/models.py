"""Builds a model that is stored in sentence-transformers' layout, as one plain PyTorch module.

The file `modules.json` lists the model's modules in order, each with its type and its folder: a Transformer (the
encoder), a Pooling, and then any Dense (a linear layer with an activation) and Normalize. An argument `model` is the
config's section that names the model.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.config.schema import ModelConfig
from paring.errors import ParingError, name_some
from paring.graph.trees import NamedTensors
from paring.models import hugging_face
from paring.models.weights import read_weights
from paring.plugins.values import listed
from paring.system.files import PlainData

_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""The ways to pool. A key is the name of the flag `pooling_mode_KEY` in the model's settings, and its value is the
name of the mode. If several flags are set, the pooled vectors are concatenated in this order."""
MODULES = "modules.json"
ENCODER_SETTINGS = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"


def file_of_model(model: ModelConfig, name: str) -> Path | None:
    """Return a file of the model's folder or repository, or None if it has none of this name."""
    with hugging_face.loading(model) as transformers:
        found = transformers.utils.cached_file(
            model.name, name, revision=model.revision, _raise_exceptions_for_missing_entries=False
        )
    return None if found is None else Path(found)


def settings_in(model: ModelConfig, name: str) -> Any:
    """Return the content of one of the model's JSON files, or an empty dict if the model has no such file."""
    path = file_of_model(model, name) if model.kind == "hf" else None
    return {} if path is None else json.loads(path.read_bytes())


def _pooled(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Pool `states` of [batch, length, width] over the tokens at which `mask`, of [batch, length, 1], is 1."""
    # Each token's position, counted from 1. It is 0 at the tokens that are masked.
    places = mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)[:, None]
    if mode == "cls":
        is_first = (mask.cumsum(1) == 1) * mask
        return (states * is_first).sum(1)
    if mode == "lasttoken":
        is_last = places == places.amax(1, keepdim=True)
        return (states * is_last).sum(1)
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)  # so that a masked token is never the largest
    # The remaining modes are means. "weightedmean" weighs each token by its position.
    weights = places if mode == "weightedmean" else mask
    total = weights.sum(1).clamp_min(1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalized(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class Embedder(nn.Module):
    """Runs an encoder, pools its states in each of the `modes`, and passes the joined vector through `after`.

    The first `skipped` tokens, which are the prompt's, are left out of the pooling. If `width` is given, only that many
    leading values of the vector are returned.
    """

    def __init__(
        self, encoder: nn.Module, modes: list[str], after: nn.ModuleDict, skipped: int, width: int | None
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.modes = modes
        self.after = after
        self.skipped = skipped
        self.width = width

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> NamedTensors:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]  # the last hidden states
        mask = attention_mask[..., None].to(states.dtype)
        if self.skipped:
            mask = mask * (mask.cumsum(1) > self.skipped)
        x = torch.cat([_pooled(states, mask, mode) for mode in self.modes], 1)
        for step in self.after.values():
            x = step(x)
        return {"embedding": x if self.width is None else x[:, : self.width]}


class _WithResidual(nn.Module):
    """A Dense module that adds its input to its output. The input is projected first if the widths differ."""

    def __init__(self, layer: nn.Linear, activation: nn.Module) -> None:
        super().__init__()
        # The layer is named "0", as it is in the nn.Sequential that a Dense module without a residual is built as.
        self.add_module("0", layer)
        self.activation = activation
        in_width = layer.in_features
        out_width = layer.out_features
        self.residual = nn.Identity() if in_width == out_width else nn.Linear(in_width, out_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.get_submodule("0")(x)) + self.residual(x)
        return y


def _dense_module(model: ModelConfig, folder: str, pretrained: bool) -> nn.Module:
    """Build sentence-transformers' Dense module, a linear layer and an activation, from this folder of the model."""
    settings = settings_in(model, f"{folder}/config.json")
    package, _, name = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or not hasattr(nn, name):
        raise ParingError(f"{model.name} ends in the activation {package}.{name}, which is not one of torch.nn")
    # Refuse a layer whose input or output is named as anything but "sentence_embedding", which is the pooled vector.
    if {settings.get(key) for key in ("module_input_name", "module_output_name")} - {None, "sentence_embedding"}:
        raise ParingError(f"the layer in {folder} of {model.name} acts on something else than the pooled vector")
    layer = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    module_class = _WithResidual if settings.get("use_residual") else nn.Sequential
    module = module_class(layer, getattr(nn, name)())
    if pretrained:
        file = file_of_model(model, f"{folder}/model.safetensors")
        file = file or file_of_model(model, f"{folder}/pytorch_model.bin")
        if file is None:
            raise ParingError(f"{model.name} has no weights in {folder}")
        weights, _ = read_weights(file)
        module.load_state_dict({key.replace("linear.", "0."): value for key, value in weights.items()})
    return module


def is_cross_encoder(model: ModelConfig) -> bool:
    """Return whether the model scores a pair of texts with a classifier's head, instead of embedding each text."""
    return hugging_face.has_architecture(model, "ForSequenceClassification")


def _pooling_modes(model: ModelConfig, pooling: PlainData) -> list[str]:
    """Return the ways to pool, which the settings give by name or by a flag for each."""
    flagged = [mode for flag, mode in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
    modes: list[str] = listed(pooling.get("pooling_mode") or flagged)
    if unknown := set(modes) - set(_MODES.values()):
        raise ParingError(f"{model.name} pools by {name_some(unknown)}, which Paring does not have")
    return modes


def build_embedder(model: ModelConfig, prompt_tokens: int, *, pretrained: bool) -> Embedder:
    """Build the modules that the model lists. A plain encoder gets mean pooling, as sentence-transformers gives it.

    `prompt_tokens` is the number of tokens in the prompt that is put before each text.
    """
    modes = ["mean"]
    skipped = 0
    after = nn.ModuleDict()
    for module in settings_in(model, MODULES):
        module_type = module["type"].rpartition(".")[2]
        folder = module["path"]
        if module_type == "Pooling":
            pooling = settings_in(model, f"{folder}/config.json")
            modes = _pooling_modes(model, pooling)
            skipped = 0 if pooling.get("include_prompt", True) else prompt_tokens
        elif module_type == "Dense":
            after[folder] = _dense_module(model, folder, pretrained)
        elif module_type == "Normalize":
            after[folder] = _Normalized()
        elif module_type != "Transformer" or folder:  # the encoder is built below, and must lie in the top folder
            raise ParingError(
                f"task=embedding takes Transformer, Pooling, Dense and Normalize, "
                f"but {model.name} has {module['type']} in {folder!r}"
            )
    encoder: Any = hugging_face.build(model, classes=0, pretrained=pretrained)  # so it has no head
    if encoder.config.is_encoder_decoder:
        encoder = encoder.get_encoder()
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None  # `Embedder` pools the states itself, and never uses this layer's output
    # "truncate_dim" is the number of leading values to which the model cuts its vectors, if it does.
    return Embedder(encoder, modes, after, skipped, settings_in(model, MODEL_SETTINGS).get("truncate_dim"))
