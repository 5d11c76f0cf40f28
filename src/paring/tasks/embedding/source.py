"""Models in sentence-transformers' layout, with their own pooling, dense layers, normalisation and prompts."""

import importlib.util
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.data.batches import Data
from paring.data.splits import shares_in
from paring.data.tables.text_rows import read_rows
from paring.data.tables.texts import TextData
from paring.data.tables.tokens import save_tokenizer
from paring.errors import ParingError, name_some, not_among
from paring.models import hugging_face
from paring.models.builders import build_model as build_plain
from paring.models.weights import read_weights
from paring.system.files import write_bytes, write_json
from paring.system.manifest import Manifest
from paring.system.progress import Progress
from paring.tasks.embedding.objects import LibraryModel, prompt_tokens, stated_length
from paring.tasks.encoding import encoder_for
from paring.tasks.pipelines import whole_texts

FOLDER = "sentence-transformers"
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""Each way to pool, by its flag's name, in the order in which several are joined."""
_SETTINGS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def _file(model: Mapping[str, Any], name: str) -> Path | None:
    with hugging_face.loading(model) as transformers:
        options = {"revision": model.get("revision"), "_raise_exceptions_for_missing_entries": False}
        found = transformers.utils.cached_file(model["name"], name, **options)
    return None if found is None else Path(found)


def _settings(model: Mapping[str, Any], name: str) -> Any:
    path = _file(model, name) if model["kind"] == "hf" else None
    return {} if path is None else json.loads(path.read_bytes())


def _pooled(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    places = mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)[:, None]
    if mode in ("cls", "lasttoken"):
        chosen = (mask.cumsum(1) == 1) * mask if mode == "cls" else places == places.amax(1, keepdim=True)
        return (states * chosen).sum(1)
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)
    weights = places if mode == "weightedmean" else mask
    total = weights.sum(1).clamp_min(1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalized(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class Embedder(nn.Module):
    """`skipped` first tokens, which are the prompt's, are left out of the pooling. `width` cuts the vector short."""

    def __init__(
        self, encoder: nn.Module, modes: list[str], after: Mapping[str, nn.Module], skipped: int, width: int | None
    ) -> None:
        super().__init__()
        self.encoder, self.modes, self.after, self.skipped = encoder, modes, nn.ModuleDict(after), skipped
        self.width = width

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].to(states.dtype)
        mask = mask * (mask.cumsum(1) > self.skipped) if self.skipped else mask
        x = torch.cat([_pooled(states, mask, mode) for mode in self.modes], 1)
        for step in self.after.values():
            x = step(x)
        return {"embedding": x if self.width is None else x[:, : self.width]}


class _WithResidual(nn.Module):
    """A dense layer that adds its input, through a projection if the widths differ."""

    def __init__(self, layer: nn.Linear, activation: nn.Module) -> None:
        super().__init__()
        self.add_module("0", layer)
        self.activation, widths = activation, (layer.in_features, layer.out_features)
        self.residual = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.get_submodule("0")(x)) + self.residual(x)
        return y


def _dense(model: Mapping[str, Any], folder: str, pretrained: bool) -> nn.Module:
    own = _settings(model, f"{folder}/config.json")
    path, _, name = own.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not path.startswith("torch.nn") or not hasattr(nn, name):
        raise ParingError(f"{model['name']} ends in the activation {path}.{name}, which is not one of torch.nn")
    if {own.get(key) for key in ("module_input_name", "module_output_name")} - {None, "sentence_embedding"}:
        raise ParingError(f"the layer in {folder} of {model['name']} acts on something else than the pooled vector")
    layer = nn.Linear(own["in_features"], own["out_features"], own.get("bias", True))
    dense = (_WithResidual if own.get("use_residual") else nn.Sequential)(layer, getattr(nn, name)())
    if pretrained:
        if (file := _file(model, f"{folder}/model.safetensors") or _file(model, f"{folder}/pytorch_model.bin")) is None:
            raise ParingError(f"{model['name']} has no weights in {folder}")
        dense.load_state_dict({key.replace("linear.", "0."): value for key, value in read_weights(file)[0].items()})
    return dense


def _is_cross_encoder(model: Mapping[str, Any]) -> bool:
    return hugging_face.is_for(model, "ForSequenceClassification")


def claims(config: Mapping[str, Any]) -> bool:
    """Texts without labels for a sentence-transformers model are for this task."""
    data, model = config["data"], config["model"]
    return data["kind"] == "table" and data["label"] is None and bool(_settings(model, "modules.json"))


def load_data(config: Mapping[str, Any], progress: Progress, started: Mapping[str, Any] | None) -> Data:
    settings, model = config["data"], config["model"]
    if settings["kind"] != "table":
        raise ParingError("task=embedding takes its texts from data=table")
    rows, own = read_rows(Path(settings["root"]), settings["text"], None), _settings(model, _SETTINGS[1])
    crossed, prompts = _is_cross_encoder(model), _settings(model, _SETTINGS[2])
    if len(rows.columns) != (2 if crossed else 1):
        raise ParingError(
            f"{'a cross-encoder takes two columns' if crossed else 'an embedding takes one column'} in data.text"
        )
    limited = {
        **config,
        "data": {**settings, "max_length": settings["max_length"] or stated_length(own.get("max_seq_length"))},
    }
    if started is not None and not settings["max_length"]:
        limited["data"]["max_length"] = started["preprocessing"]["max_length"]
    encoder = encoder_for(limited, rows, whole_length=bool(_settings(model, _SETTINGS[0])))
    if own.get("do_lower_case"):
        from tokenizers import normalizers

        backend = encoder.tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    if (name := settings["prompt"] or prompts.get("default_prompt_name")) is not None:
        if name not in (known := prompts.get("prompts") or {}):
            raise ParingError(not_among(f"data.prompt={name} is not one of the model's prompts", name, list(known)))
        encoder.prompt = known[name]
    data = TextData(
        rows, None, ["score"] if crossed else [], encoder, batch_size=settings["batch_size"], **shares_in(settings)
    )
    length = prompt_tokens(encoder.tokenizer, encoder.prompt)
    data.task = {"kind": "embedding", "metric": "rank" if crossed else "neighbours", "prompt_tokens": length}
    data.model_is_trained = True
    return data


def build_model(config: Mapping[str, Any], record: Mapping[str, Any], pretrained: bool) -> nn.Module:
    """A plain encoder gets mean pooling, as sentence-transformers gives it."""
    model = config["model"]
    if model["kind"] != "hf" or _is_cross_encoder(model):
        return build_plain(model, len(record["classes"]), (), download=pretrained)
    pretrained, modes, after, skipped = pretrained and model["pretrained"], ["mean"], dict[str, nn.Module](), 0
    for module in _settings(model, "modules.json") or ():
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            own = _settings(model, f"{folder}/config.json")
            named = own.get("pooling_mode") or [
                mode for flag, mode in _MODES.items() if own.get(f"pooling_mode_{flag}")
            ]
            modes, skipped = (
                [named] if isinstance(named, str) else named,
                0 if own.get("include_prompt", True) else record["task"]["prompt_tokens"],
            )
        elif kind in ("Dense", "Normalize"):
            after[folder] = _dense(model, folder, pretrained) if kind == "Dense" else _Normalized()
        elif kind != "Transformer" or folder:
            raise ParingError(
                f"task=embedding takes Transformer, Pooling, Dense and Normalize, "
                f"but {model['name']} has {module['type']} in {folder!r}"
            )
    if unknown := set(modes) - set(_MODES.values()):
        raise ParingError(f"{model['name']} pools by {name_some(unknown)}, which Paring does not have")
    encoder: Any = hugging_face.build(model, 0, pretrained=pretrained)
    encoder = encoder.get_encoder() if encoder.config.is_encoder_decoder else encoder
    if getattr(encoder, "pooler", None) is not None:
        encoder.pooler = None
    return Embedder(encoder, modes, after, skipped, _settings(model, _SETTINGS[2]).get("truncate_dim"))


def save_beside(config: Mapping[str, Any], data: Any, dense: nn.Module, state: Mapping[str, Tensor], run: Path) -> None:
    """Write a folder that sentence-transformers loads, with the weights as they ship, unless sizes have changed."""
    shapes = [{key: tensor.shape for key, tensor in side.items()} for side in (dense.state_dict(), state)]
    if not isinstance(dense, Embedder) or shapes[0] != shapes[1]:
        return
    model, folder, files = config["model"], run / FOLDER, dict[str, bytes]()
    names = [
        *_SETTINGS,
        *(f"{module['path']}/config.json" for module in _settings(model, _SETTINGS[0]) or () if module["path"]),
    ]
    files |= {name: path.read_bytes() for name in names if (path := _file(model, name)) is not None}
    homes = {"encoder.": "", **{f"after.{name}.": f"{name}/" for name in dense.after}}
    for prefix, home in homes.items():
        own = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
        if own := {re.sub(r"^0\.", "linear.", key): tensor for key, tensor in own.items()}:
            files[f"{home}model.safetensors"] = safetensors.torch.save(own, {"format": "pt"})
    for name, content in files.items():
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise ParingError(f"the modules.json of {model['name']} names a folder outside its own")
        Manifest((folder / name).parent).claim([Path(name).name])
        write_bytes(folder / name, content)
    Manifest(folder).claim(["config.json"])
    write_json(folder / "config.json", json.loads(dense.encoder.config.to_json_string()))  # type: ignore[operator,union-attr]
    save_tokenizer(getattr(data, "inner", data).encoder.tokenizer, folder)


def require_same_answers(config: Mapping[str, Any], data: Data, dense: nn.Module) -> None:
    """Refuse a model's folder from which sentence-transformers, if it is installed, computes other vectors."""
    model = config["model"]
    is_as_published = model.get("pretrained") and not (model["args"] or config["weights"] or config["start"])
    if not isinstance(dense, Embedder) or not isinstance(data, TextData) or not is_as_published:
        return
    if not _settings(model, _SETTINGS[0]) or importlib.util.find_spec("sentence_transformers") is None:
        return
    from sentence_transformers import SentenceTransformer

    with hugging_face.loading(model):
        options: dict[str, Any] = hugging_face.hub_options(model) | {"model_kwargs": {"dtype": torch.float32}}
        original = SentenceTransformer(model["name"], device="cpu", **options)
    original.prompts, original.default_prompt_name = {"own": data.encoder.prompt}, "own"
    library = LibraryModel(original, dense, data.encoder.tokenizer, original.max_seq_length or 0, data.encoder.prompt)
    if texts := whole_texts(data):
        library.require_same_answers(data.encoder, texts)
