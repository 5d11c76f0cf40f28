"""The tokenizer that a config's texts go through."""

from typing import Any

from paring.config.schema import Config
from paring.data.tables.text_rows import Rows
from paring.data.tables.tokens import Encoder, load_tokenizer
from paring.errors import ParingError
from paring.models import hugging_face

_USUAL_LENGTH = 512


def encoder_for(config: Config, rows: Rows, *, whole_length: bool = False) -> Encoder:
    settings, model = config.data, config.model
    if model.kind == "hf" and not hugging_face.takes_text(model):
        raise ParingError(f"data=table holds texts, but model.name={model.name} takes {hugging_face.modality(model)}")
    if model.kind not in ("custom", "hf"):
        raise ParingError("data=table holds texts, so it needs a text model: model=hf model.name=..., or model=custom")
    if not (name := settings.tokenizer or (model.kind == "hf" and model.name)):
        raise ParingError("with model=custom, name a Hugging Face tokenizer or its folder: data.tokenizer=...")
    options: dict[str, Any] = {}
    if model.kind == "hf":
        options = {"pad_id": hugging_face.pad_id(model), "side": hugging_face.padding_side(model)}
        options |= hugging_face.hub_options(model)
    tokenizer = load_tokenizer(name, **(options | {"revision": None} if settings.tokenizer else options))
    most = hugging_face.most_tokens(model) if model.kind == "hf" else None
    if most and (settings.max_length or 0) > most:
        raise ParingError(f"data.max_length={settings.max_length} is beyond the model's {most} positions")
    if model.kind == "hf" and len(tokenizer) > (known := hugging_face.configuration(model).vocab_size):
        raise ParingError(f"the tokenizer has {len(tokenizer):,} tokens, but the model only {known:,}")
    usual = most if whole_length and most else _USUAL_LENGTH  # sentence-transformers cuts a text no sooner
    length = settings.max_length or min(tokenizer.model_max_length, most or usual, usual)
    return Encoder(tokenizer, length, rows.columns, settings.label)
